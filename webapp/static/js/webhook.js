// The page that shows a secret answers a POST. A reload should not make another.
history.replaceState(null, "", document.getElementById("deliveries").dataset.page + location.search);
