// The run page's tabs. All of them are in the page, so that events keep each one current.
// `?tab=` names the open one, and an anchor opens the tab and the folds that hold its target.

const links = [...document.querySelectorAll("[data-opens]")];
const panels = [...document.querySelectorAll("[data-tab]")];
const namesOf = (panel) => panel.dataset.tab.split(" ");

function open(name) {
  for (const link of links) link.ariaCurrent = link.dataset.opens === name ? "true" : null;
  for (const panel of panels) panel.hidden = !namesOf(panel).includes(name);
  const current = links.find((link) => link.ariaCurrent);
  current.parentElement.scrollLeft = current.offsetLeft - current.parentElement.clientWidth / 2;
}

function followAddress() {
  const target = document.getElementById(location.hash.slice(1));
  const panel = target?.closest("[data-tab]");
  const asked = panel ? namesOf(panel)[0] : new URLSearchParams(location.search).get("tab");
  open((links.find((link) => link.dataset.opens === asked) ?? links[0]).dataset.opens);
  if (!panel) return;
  target.closest("details")?.setAttribute("open", "");
  target.scrollIntoView();
}

export function startTabs() {
  for (const link of links) {
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
      event.preventDefault();
      if (link.href !== location.href) history.pushState(null, "", link.href);
      followAddress();
    });
  }
  addEventListener("popstate", followAddress);
  followAddress();
}
