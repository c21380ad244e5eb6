// Suggestions while a title is typed, and a preview that follows its form. The pages work without.

const PAUSE_MS = 150;

document.cookie = `mindrec_zone=${encodeURIComponent(
  Intl.DateTimeFormat().resolvedOptions().timeZone,
)}; path=/console; max-age=31536000; samesite=lax`;

// Text is only ever appended as text, never as markup.
function element(tag, attributes, ...children) {
  const made = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) made.setAttribute(name, value);
  made.append(...children);
  return made;
}

// Runs `work` after a pause. A further call cancels the one before, so no old answer comes late.
function latestOnly(work) {
  let controller;
  const cancel = () => controller?.abort();
  const start = () => {
    cancel();
    const { signal } = (controller = new AbortController());
    setTimeout(() => signal.aborted || work(signal), PAUSE_MS);
  };
  return { start, cancel };
}

function suggest(picker) {
  const input = picker.querySelector("input[type=search]");
  const list = element("ul", { role: "listbox", id: `${input.id}.options`, "aria-label": "Products" });
  let items = [];
  let active = -1;

  function mark(number) {
    active = number;
    items.forEach((_, n) => list.children[n].setAttribute("aria-selected", n === active));
    input.setAttribute("aria-activedescendant", list.children[active]?.id ?? "");
    list.children[active]?.scrollIntoView({ block: "nearest" });
  }

  function show(found, note) {
    items = found;
    const options = found.map((item, n) =>
      element("li", { role: "option", id: `${list.id}.${n}` }, item.title, " ", element("small", {}, item.id)),
    );
    list.replaceChildren(...options, ...(note ? [element("li", { role: "presentation" }, note)] : []));
    list.hidden = !list.children.length;
    input.setAttribute("aria-expanded", !list.hidden);
    mark(-1);
  }

  const search = latestOnly(async (signal) => {
    const text = input.value.trim();
    if (!text) return show([]);
    try {
      const response = await fetch(`/console/suggestions?${new URLSearchParams({ text })}`, { signal });
      const found = (await response.json()).items;
      show(found, found.length ? "" : "No product matches");
    } catch {
      if (!signal.aborted) show([], "Press Enter to search");
    }
  });

  function close() {
    search.cancel();
    show([]);
  }

  function choose(item) {
    const { name, type } = picker.dataset;
    const chosen = picker.querySelector(".chosen");
    if (type === "radio") chosen.replaceChildren();
    const tick = element("input", { type, name, value: item.id, checked: "" });
    const title = element("span", {}, item.title, " ", element("small", {}, item.id));
    chosen.append(element("label", { class: "chip" }, tick, title));
    picker.querySelector(".offers")?.remove();
    input.value = "";
    close();
    if ("submits" in picker.dataset) input.form.requestSubmit();
    else tick.dispatchEvent(new Event("change", { bubbles: true }));
  }

  input.after(list);
  input.setAttribute("role", "combobox");
  input.setAttribute("aria-autocomplete", "list");
  input.setAttribute("aria-controls", list.id);
  show([]);
  input.addEventListener("input", search.start);
  input.addEventListener("blur", close);
  input.addEventListener("keydown", (event) => {
    if (list.hidden) return;
    if (event.key === "ArrowDown") mark(Math.min(active + 1, items.length - 1));
    else if (event.key === "ArrowUp") mark(Math.max(active - 1, -1));
    else if (event.key === "Enter" && active >= 0) choose(items[active]);
    else if (event.key === "Escape") close();
    else return;
    event.preventDefault();
  });
  // A click would come only after the field has lost the focus, and the list has closed.
  list.addEventListener("mousedown", (event) => {
    event.preventDefault();
    const item = items[[...list.children].indexOf(event.target.closest("li"))];
    if (item) choose(item);
  });
}

function followWithPreview(form) {
  const comparison = form.querySelector("#comparison");
  const refresh = latestOnly(async (signal) => {
    const body = new URLSearchParams(new FormData(form));
    body.set("do", "preview");
    try {
      const response = await fetch(form.getAttribute("action"), { method: "POST", body, signal });
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      comparison.replaceChildren(...page.querySelector("#comparison").childNodes);
    } catch {
      if (signal.aborted) return;
      comparison.replaceChildren(element("p", { class: "message warn" }, "Press Preview to see the lists."));
    }
    comparison.setAttribute("aria-busy", false);
  });
  form.addEventListener("change", () => {
    for (const each of form.querySelectorAll("[data-zone]")) each.textContent = form.elements.zone.value;
    comparison.setAttribute("aria-busy", true);
    refresh.start();
  });
}

document.querySelectorAll(".picker").forEach(suggest);
document.querySelectorAll("form[data-previews]").forEach(followWithPreview);
