// Keeps a page up to date by fetching it again. Everything else works without scripts.
const INTERVAL = 2000;
const CONTROLS = "main a, main button";
let pressed = false;
let posting = false;

// A swap would lose a click in progress, the error being copied, or what has been typed.
const isInUse = () => pressed || posting || isHeld();
const isHeld = () =>
  !getSelection().isCollapsed ||
  document.activeElement.matches("main input") ||
  [...document.querySelectorAll("main input")].some((box) => box.value !== box.defaultValue);

async function refresh() {
  const response = await fetch(location.href, { signal: AbortSignal.timeout(30000) });
  const page = new DOMParser().parseFromString(await response.text(), "text/html");
  const fresh = page.querySelector("main");
  if (!fresh) throw new Error(`The answer was not a page: ${response.status}`);
  document.getElementById("held").hidden = !isHeld();
  if (isInUse()) return;
  const target = (control) => control.href ?? control.form?.action;
  const focused = document.activeElement.matches(CONTROLS) && target(document.activeElement);
  const scrolled = [...document.querySelectorAll("pre")].map((box) => box.scrollTop);
  document.querySelector("main").replaceWith(fresh);
  document.title = page.title;
  hideClosed();
  document.querySelectorAll("pre").forEach((box, at) => (box.scrollTop = scrolled[at]));
  const controls = [...document.querySelectorAll(CONTROLS)];
  controls.find((control) => target(control) === focused)?.focus({ preventScroll: true });
}

// A long job's result shows on every page for a while, so the address cannot say that it is closed.
function hideClosed() {
  for (const banner of document.querySelectorAll("[data-news]")) {
    if (sessionStorage.getItem(banner.dataset.news)) banner.remove();
  }
}

async function keepUp() {
  const offline = document.getElementById("offline");
  while (document.querySelector("main[data-live]")) {
    await new Promise((resolve) => setTimeout(resolve, INTERVAL));
    if (!document.hidden) offline.hidden = await refresh().then(() => true, () => false);
  }
}

// The second half of a double click may land on the next page, where Pause has become Resume.
addEventListener("click", (event) => {
  if (event.detail > 1 && event.target.closest("button")) event.preventDefault();
  const news = event.target.closest("[data-close]")?.closest("[data-news]");
  if (news) sessionStorage.setItem(news.dataset.news, "closed");
});
// A second post may reach another process, which knows nothing of the first.
addEventListener("submit", (event) => {
  if (event.target.method !== "post") return;
  if (posting) return event.preventDefault();
  posting = true;
  setTimeout(() => (posting = false), 5000); // in case the visitor stops the post
});
addEventListener("pointerdown", (event) => (pressed = event.button === 0));
addEventListener("pointerup", () => (pressed = false));
addEventListener("pointercancel", () => (pressed = false));
hideClosed();
keepUp();
