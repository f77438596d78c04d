// Fetches the page again and again, and says so when its figures are old.
//
// Timers stop while a laptop sleeps, and slow down in a hidden tab. So one tick a second decides everything,
// by the time of day.

// In milliseconds
const INTERVAL = 5000;
const RETRY = 2000;  // after a failure
const PATIENCE = 3000;  // a request that takes longer gets the notice, and goes on
const TIMEOUT = 10000;
const PASSWORD_TIMEOUT = 60000;  // giving up a request would close the dialog that asks for a password

const NO_ANSWER = "The bridge is not answering.";
const NO_PASSWORD = "There is no answer yet. The browser may be asking for a password.";
// Not `location.href`, which may hold a password. `fetch` refuses such an address.
const ADDRESS = location.origin + location.pathname + location.search;
const notice = document.getElementById("page:stale");
const figuresOf = (page) => page.getElementById("page:figures");
const since = (moment) => Math.abs(Date.now() - moment);  // the clock may have been put back

let askedAt = Date.now(), answeredAt = Date.now();
let request = null;  // the AbortController of the one that is under way
let failure = "";  // why the latest one failed, or is slow
let isExplained = false;  // `explainWait` has begun for it
let heldBack = null;  // the latest figures, if the selection has kept some of them off the page

function duration(milliseconds) {
  const seconds = milliseconds / 1000;
  const [size, unit] = [[86400, "day"], [3600, "hour"], [60, "minute"]].find(([size]) => seconds >= size) ?? [1, "second"];
  const count = Math.floor(seconds / size);
  return `${count} ${unit}${count === 1 ? "" : "s"}`;
}

function showAge() {
  const isOld = Boolean(failure) || since(answeredAt) > 2 * INTERVAL;  // as after a sleep
  if (!isOld && notice.hidden) return;
  keepingPlace(() => {
    notice.hidden = !isOld;
    notice.classList.toggle("is-bad", Boolean(failure));
    setText(notice.firstElementChild, failure);
    const next = failure ? "Trying again…" : "Updating…";
    setText(notice.lastElementChild, `These figures are ${duration(since(answeredAt))} old. ${next}`);
  });
}

function show(figures) {
  keepingPlace(() => {
    heldBack = patch(figuresOf(document), figures) ? figures : null;
    applyFilter();
  });
  document.getElementById("page:held").hidden = !heldBack;
}

function complaintAbout(response) {
  if (response.type === "opaqueredirect") return "The request was redirected. Load the page again to sign in.";
  if ([401, 403].includes(response.status)) return `Access was refused (HTTP ${response.status}). Load the page again to sign in.`;
  return `The bridge, or a proxy in front of it, answered HTTP ${response.status}.`;
}

/** Fetch the page and show it. Return why that failed, if it did. */
async function update(signal) {
  let response, text;
  try {
    response = await fetch(ADDRESS, { signal, redirect: "manual" });
    text = await response.text();
  } catch {
    return signal.aborted ? NO_ANSWER : "The bridge cannot be reached.";
  }
  if (!response.ok) return complaintAbout(response);
  if (!text.includes("<title>mcp-bridge</title>")) return "Something other than the bridge answered.";
  if (!text.includes(`data-assets="${document.documentElement.dataset.assets}"`)) {
    history.replaceState({ filter: filterText() }, "");
    location.reload();
    return "The bridge has a new version of this page.";
  }
  show(figuresOf(new DOMParser().parseFromString(text, "text/html")));
  answeredAt = Date.now();
  return "";
}

/** A browser holds back a 401 while it asks for a password, unless the request was made without credentials. */
async function explainWait() {
  const slow = request;
  isExplained = true;
  failure = NO_ANSWER;
  const options = { method: "HEAD", signal: slow.signal, credentials: "omit", cache: "no-store", redirect: "manual" };
  const response = await fetch(ADDRESS, options).catch(() => null);
  if (request === slow && response?.status === 401) failure = NO_PASSWORD;
  showAge();
}

async function refresh() {
  request = new AbortController();
  isExplained = false;
  askedAt = Date.now();
  failure = await update(request.signal).catch((error) => `The page could not be updated: ${error}.`);
  request = null;
  showAge();
}

function tick() {
  if (document.hidden) return;  // nobody is looking, so the bridge is spared the work
  if (request) {
    if (since(askedAt) >= (failure === NO_PASSWORD ? PASSWORD_TIMEOUT : TIMEOUT)) request.abort();
    else if (since(askedAt) >= PATIENCE && !isExplained) explainWait();
  } else if (since(askedAt) >= (failure ? RETRY : INTERVAL)) {
    refresh();
  }
  showAge();
}

setInterval(tick, 1000);
document.addEventListener("visibilitychange", tick);
document.addEventListener("selectionchange", () => heldBack && getSelection().isCollapsed && show(heldBack));

setText(document.getElementById("page:pace"), ` · refreshes\u00a0every\u00a0${INTERVAL / 1000}\u00a0s`);
setFilter(history.state?.filter ?? filterText());
if (history.state) history.replaceState(null, "");
reveal(location.hash);
