// Keeps a page up to date by fetching it again. Everything else works without scripts.
const INTERVAL = 2000;
const CONTROLS = "main a, main button";
let pressed = false;

// A swap in mid-click would lose the click, and one in mid-selection the error being copied.
const isInUse = () =>
  pressed || !getSelection().isCollapsed || document.activeElement.matches("input");

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (!fresh) throw new Error(`The answer was not a page: ${response.status}`);
  if (isInUse()) return;
  const target = (control) => control.href ?? control.form?.action;
  const focused = target(document.activeElement);
  const scrolled = [...document.querySelectorAll(".scroll")].map((box) => box.scrollLeft);
  document.querySelector("main").replaceWith(fresh);
  document.querySelectorAll(".scroll").forEach((box, at) => (box.scrollLeft = scrolled[at]));
  const controls = [...document.querySelectorAll(CONTROLS)];
  controls.find((control) => target(control) === focused)?.focus({ preventScroll: true });
}

async function keepUp() {
  const offline = document.getElementById("offline");
  while (document.querySelector("main[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, INTERVAL));
    if (!document.hidden) offline.hidden = await refresh().then(() => true, () => false);
  }
}

addEventListener("pointerdown", (event) => (pressed = event.button === 0));
addEventListener("pointerup", () => (pressed = false));
addEventListener("pointercancel", () => (pressed = false));
keepUp();
