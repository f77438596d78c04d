// Makes the page equal to a newer copy of it, without disturbing the reader.
//
// A browser drops the focus and the selection from a node that is replaced or moved. So nodes are changed in
// place, and the others move around one that has either. Selected text is not changed at all.

const READERS_ATTRIBUTES = ["open", "hidden"];  // the reader sets these, by folding and filtering

function setText(element, text) {
  if (element.textContent !== text) element.textContent = text;
}

/** A node's children, each by a key that is the same in the next copy. page.html says how. */
function childrenByKey(parent) {
  const children = new Map();
  let key = "";
  for (const node of parent.childNodes) {
    const name = node instanceof Element
      ? `${node.localName} ${node.id || (node.dataset.key ?? node.classList[0] ?? "")}`
      : `text after ${key}`;
    let repeat = 0;
    while (children.has(key = `${repeat} ${name}`)) repeat++;
    children.set(key, node);
  }
  return children;
}

function patchAttributes(element, model) {
  for (const name of new Set([...element.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    if (READERS_ATTRIBUTES.includes(name) || value === element.getAttribute(name)) continue;
    if (value === null) element.removeAttribute(name);
    else element.setAttribute(name, value);
  }
}

/** Make `root` equal to `rootModel`. Return whether the selection has held back a change. */
function patch(root, rootModel) {
  const selection = getSelection();
  const range = selection.rangeCount && !selection.isCollapsed ? selection.getRangeAt(0) : null;
  const isSelected = (node) => range?.intersectsNode(node);
  let isHeld = false;

  /** Make a change, unless it is in the selection. */
  function unless(touchesSelection, change) {
    if (touchesSelection) isHeld = true;
    else change();
  }

  function insert(parent, node, before) {
    const offset = () => before ? [...parent.childNodes].indexOf(before) : parent.childNodes.length;
    unless(isSelected(parent) && range.isPointInRange(parent, offset()), () => parent.insertBefore(node, before));
  }

  function patchNode(node, model) {
    if (node.isEqualNode(model)) return;
    if (!(node instanceof Element)) return unless(isSelected(node), () => node.data = model.data);
    if (node.hasAttribute("data-own")) return;
    patchAttributes(node, model);
    const children = childrenByKey(node), models = childrenByKey(model);
    for (const [key, child] of children) {
      if (!models.has(key)) unless(isSelected(child), () => child.remove());
    }
    const keepsOrder = node.hasAttribute("data-keeps-order");
    let place = node.firstChild;
    for (const [key, childModel] of models) {
      const child = children.get(key);
      if (!child) {
        insert(node, document.importNode(childModel, true), place);
        continue;
      }
      patchNode(child, childModel);
      const stays = keepsOrder || child === place || isSelected(child) || child.contains(document.activeElement);
      if (stays) place = child.nextSibling;
      else insert(node, child, place);
    }
  }

  patchNode(root, rootModel);
  return isHeld;
}

/** Make a change, and scroll by as much as it has moved what the reader is looking at. */
function keepingPlace(change) {
  const top = (element) => element.getBoundingClientRect().top;
  const isShown = (element) => element.getClientRects().length > 0;
  const candidates = scrollY > 0 ? document.querySelectorAll("section, section > *") : [];
  const marks = [...candidates]
    .filter((element) => isShown(element) && top(element) >= 0 && top(element) < innerHeight)
    .sort((one, other) => other.matches(":target") - one.matches(":target"))
    .map((element) => [element, top(element)]);
  change();
  const [mark, before] = marks.find(([element]) => isShown(element)) ?? [];
  if (mark && Math.abs(top(mark) - before) >= 1) scrollBy(0, top(mark) - before);
}
