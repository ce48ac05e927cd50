// Shows the page that the address names after its #. The server writes all the HTML, and marks it up with:
//   data-load, data-after   replace this element with that path's, after so many milliseconds
//   data-post, data-into    send this form there, and put the answer in the element with that ID
//   data-live               do so as the form is typed in, too
//   data-typed, data-typed-into   but use these while it is typed in, unless the field is marked data-redraws
//   data-upload, data-into  send this field's file there, and put the name that it gets in the field with that ID
//   data-print              print the page
//   data-again              press this button as soon as it arrives, because the answer was not ready
//   data-go                 show that page, with this form as its query
//   data-download           save that path as the file data-name
// A live form's button with the ID next is disabled until the answer to a change has come.
// No field may be called id or dataset, which would hide those properties of its form.
"use strict";

const $ = (id) => document.getElementById(id);
const main = document.querySelector("main");
const sources = new WeakMap(); // The HTML that each loaded element came from.
const latest = new Map(); // For each target, the number of the last request for it.
const outdated = new WeakSet(); // The forms that must be drawn again, whatever is typed in them next.
let typing;

async function call(path, body) {
  const url = new URL(`pages${path}`, location.href);
  if (!url.pathname.startsWith(new URL("pages/", location.href).pathname)) throw new Error("There is no such page.");
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const response = await fetch(url, { method: body ? "POST" : "GET", body, headers }).catch(() => {
    throw new Error("The server does not answer. Check that it is running.");
  });
  if (response.ok) return response;
  if (response.status === 401 && path !== "/login") signOut();
  const problem = await response.json().catch(() => ({}));
  throw new Error(typeof problem.detail === "string" ? problem.detail : "There is no such page.");
}

// Downloads are not escaped, so nothing but HTML may get into the page.
function htmlOf(response) {
  if (!response.headers.get("Content-Type").startsWith("text/html")) throw new Error("There is no such page.");
  return response.text();
}

function tell(message = "") {
  $("alert").textContent = message;
  if (message) $("alert").scrollIntoView({ block: "nearest" });
}

function signOut() {
  sessionStorage.clear();
  show();
}

// Keeps the keyboard's place, the ticks and the open sections, which a page that is drawn again would lose.
function keepingPlace(change) {
  const { id: focused, selectionStart, selectionEnd } = document.activeElement ?? {};
  const ticked = [...main.querySelectorAll("[data-load] :checked")].map((box) => box.id);
  const opened = [...main.querySelectorAll("details[id][open]")].map((section) => section.id);
  change();
  for (const id of ticked) if ($(id)) $(id).checked = true;
  for (const id of opened) if ($(id)) $(id).open = true;
  if (focused && $(focused) && $(focused) !== document.activeElement) {
    $(focused).focus({ preventScroll: true });
    if (typeof selectionStart === "number") $(focused).setSelectionRange(selectionStart, selectionEnd);
  }
  for (const element of main.querySelectorAll("[data-load]")) if (!sources.has(element)) watch(element, "");
}

function watch(element, source) {
  sources.set(element, source);
  setTimeout(async () => {
    if (!element.isConnected) return;
    try {
      const html = await htmlOf(await call(element.dataset.load));
      if (!element.isConnected) return;
      if (source === null) tell();
      if (html === source) return watch(element, html);
      const fresh = document.createRange().createContextualFragment(html).firstElementChild;
      if (fresh.dataset.load) watch(fresh, html);
      keepingPlace(() => element.replaceWith(fresh));
    } catch (error) {
      if (element.isConnected) tell(error.message);
      watch(element, null);
    }
  }, source === null ? 3000 : Number(element.dataset.after));
}

// Only the newest request for a target may fill it.
function supersede(id) {
  latest.set(id, (latest.get(id) ?? 0) + 1);
  return latest.get(id);
}

async function fill(target, path, body) {
  const number = supersede(target.id);
  target.ariaBusy = "true";
  try {
    const response = await call(path, body);
    const html = await htmlOf(response);
    if (latest.get(target.id) !== number || !target.isConnected) return;
    tell();
    const page = response.headers.get("Page");
    if (!page) keepingPlace(() => (target.innerHTML = html));
    else if (location.hash === `#${page}`) await show();
    else location.hash = page;
    target.querySelector("[data-again]")?.click();
  } catch (error) {
    if (latest.get(target.id) !== number) return;
    if (!body) target.replaceChildren();
    tell(error.message);
  } finally {
    if (latest.get(target.id) === number) target.ariaBusy = null;
  }
}

async function show() {
  const isIn = Boolean(sessionStorage.getItem("token"));
  $("login").hidden = isIn;
  $("menu").hidden = main.hidden = !isIn;
  if (!isIn) {
    main.replaceChildren();
    return $("login").querySelector("input").focus();
  }
  $("who").textContent = sessionStorage.getItem("account");
  const path = location.hash.slice(1) || "/";
  for (const link of $("menu").querySelectorAll("a")) link.ariaCurrent = link.hash === `#${path}` ? "page" : null;
  await fill(main, path);
  const heading = main.querySelector("h1");
  document.title = `${heading?.textContent ?? "Error"} - ${$("site").textContent}`;
  main.focus({ preventScroll: true });
  scrollTo(0, 0);
}

async function send(form, settings, submitter) {
  const fields = new URLSearchParams();
  for (const [name, value] of new FormData(form, submitter)) {
    fields.append(name, value instanceof File ? await value.text() : value);
  }
  if (settings.go) location.hash = `${settings.go}?${fields}`;
  else await fill($(settings.into ?? "page"), settings.post, fields);
}

document.addEventListener("submit", async (event) => {
  event.preventDefault();
  const form = event.target;
  clearTimeout(typing);
  if (form.id !== "login") return send(form, { ...form.dataset, ...event.submitter?.dataset }, event.submitter);
  try {
    const response = await call("/login", new URLSearchParams(new FormData(form)));
    const { token, account = "" } = await response.json();
    sessionStorage.setItem("token", token);
    sessionStorage.setItem("account", account);
    form.reset();
    await show();
  } catch (error) {
    tell(error.message);
  }
});

async function upload(field) {
  const response = field.files.length ? await call(field.dataset.upload, field.files[0]) : null;
  $(field.dataset.into).value = response ? (await response.json()).file : "";
}

document.addEventListener("input", async ({ target }) => {
  const { form } = target;
  if (!form || !("live" in form.dataset)) return;
  try {
    if (target.dataset.upload) await upload(target);
  } catch (error) {
    return tell(error.message);
  }
  if ("redraws" in target.dataset) outdated.add(form);
  const { typed, typedInto } = form.dataset;
  const settings = typed && !outdated.has(form) ? { post: typed, into: typedInto } : form.dataset;
  supersede(settings.into); // An answer that is on its way knows nothing of this change.
  clearTimeout(typing);
  if ($("next")) $("next").disabled = true;
  typing = setTimeout(() => form.isConnected && send(form, settings), 300);
});

document.addEventListener("click", async ({ target }) => {
  if (target.id === "leave") {
    await call("/logout", new URLSearchParams()).catch(() => {});
    return signOut();
  }
  if ("print" in target.dataset) return print();
  if (!target.dataset.download) return;
  try {
    const href = URL.createObjectURL(await (await call(target.dataset.download)).blob());
    Object.assign(document.createElement("a"), { href, download: target.dataset.name }).click();
    setTimeout(() => URL.revokeObjectURL(href), 60000);
  } catch (error) {
    tell(error.message);
  }
});

addEventListener("hashchange", show);
show();
