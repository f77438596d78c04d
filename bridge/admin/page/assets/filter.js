// The filter, and links to a server's card.

const filterBox = () => document.getElementById("page:filter");  // a page of one server has none
const filterText = () => filterBox()?.querySelector("input").value ?? "";

function setFilter(text) {
  if (filterBox()) filterBox().querySelector("input").value = text;
  applyFilter();
}

/** Show only the rows and cards that have every word of the filter. */
function applyFilter() {
  const wanted = filterText().toLowerCase().split(/\s+/).filter(Boolean);
  for (const each of document.querySelectorAll("[data-words]")) {
    const words = each.dataset.words.toLowerCase();
    each.hidden = !wanted.every((word) => words.includes(word));
  }
  if (!filterBox()) return;
  const all = document.querySelectorAll(".card").length;
  const shown = document.querySelectorAll(".card:not([hidden])").length;
  filterBox().hidden = false;
  setText(filterBox().querySelector("output"), wanted.length ? `${shown} of ${all}` : "");
}

/** Unfold the card that an address such as `#NAME` leads to, even if the filter hides it. */
function reveal(hash) {
  const card = document.getElementById(hash.slice(1));
  if (!card?.matches(".card")) return;
  for (const details of card.querySelectorAll("details")) details.open = true;
  if (card.hidden) {
    setFilter("");
    card.scrollIntoView();
  }
}

addEventListener("input", applyFilter);
addEventListener("hashchange", () => reveal(location.hash));
addEventListener("click", (event) => reveal(event.target.closest("a")?.hash ?? ""));
addEventListener("keydown", (event) => {
  const input = filterBox()?.querySelector("input");
  if (event.key === "/" && input && event.target !== input && !event.ctrlKey && !event.metaKey) {
    event.preventDefault();
    input.focus();
  }
});
