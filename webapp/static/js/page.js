// What every page does: the theme toggle, menus, copying, and guards on forms.
import "./forms.js";

const root = document.documentElement;
const systemIsDark = matchMedia("(prefers-color-scheme: dark)");

function toggleTheme() {
  const system = systemIsDark.matches ? "dark" : "light";
  const current = ["dark", "light"].includes(root.dataset.theme) ? root.dataset.theme : system;
  const wanted = current === "dark" ? "light" : "dark";
  // Choosing what the system prefers goes back to following the system.
  root.dataset.theme = wanted === system ? "auto" : wanted;
  dispatchEvent(new Event("themechange"));
  localStorage.setItem("theme", root.dataset.theme);
}

async function copy(button) {
  button.dataset.label ??= button.textContent;
  try {
    await navigator.clipboard.writeText(button.dataset.copy);
    button.textContent = "Copied";
    setTimeout(() => (button.textContent = button.dataset.label), 1500);
  } catch {
    prompt("Copy this:", button.dataset.copy); // The clipboard needs HTTPS or loopback.
  }
}

systemIsDark.addEventListener("change", () => dispatchEvent(new Event("themechange")));

document.addEventListener("click", ({ target }) => {
  if (target.closest("[data-theme-toggle]")) toggleTheme();
  if (target.matches("[data-copy]")) copy(target);
  for (const menu of document.querySelectorAll(".menu[open]")) menu.open = menu.contains(target);
});

document.addEventListener("keydown", ({ key }) => {
  const menu = key === "Escape" && document.querySelector(".menu[open]");
  if (!menu) return;
  menu.open = false;
  menu.querySelector("summary").focus();
});
