// Whatever a person or a model wrote enters the page as a text node, never as markup.
const field = (id) => document.getElementById(id);
const headers = () => (field("key").value ? { Authorization: `Bearer ${field("key").value}` } : {});
let running = new AbortController();

function make(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function show(id, ...children) {
  field(id).replaceChildren(...children);
  field(id).hidden = !children.length;
}

const fail = (error) => show("status", make("span", { className: "bad", role: "alert" }, error.message));

async function call(path, options) {
  const response = await fetch(path, { headers: headers(), ...options });
  if (response.ok) return response;
  const body = await response.json().catch(() => ({}));
  throw new Error(body.error?.message ?? `The server answered ${response.status}.`);
}

async function* eventsOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let text = "", part; !(part = await reader.read()).done; ) {
    const events = (text + part.value).split("\n\n");
    text = events.pop();
    for (const event of events) {
      if (event === "data: [DONE]") return;
      yield JSON.parse(event.slice("data: ".length));
    }
  }
  throw new Error("The connection was lost.");
}

async function listModels() {
  const { data } = await (await call("v1/models")).json();
  show("model", ...data.map((model) => make("option", { value: model.id, title: model.heat_map }, model.id)));
}

function lookAt(photo, { step, heat_map }, number) {
  const look = make("div", { className: "look", role: "img", ariaLabel: `The picture at step ${number}` });
  look.style = `background-image: url(${photo.picture}); --shape: ${photo.shape}`;
  if (heat_map) look.append(make("img", { src: heat_map, alt: "" }));
  if (step.box) {
    const [left, top, right, bottom] = step.box.map((share) => 100 * share);
    look.append(make("div", { className: "box", style: `inset: ${top}% ${100 - right}% ${100 - bottom}% ${left}%` }));
  }
  return look;
}

function addStep(photo, event) {
  const { answer, probability, explanation } = event.step;
  const number = field("steps").children.length + 1;
  const said = answer ? [make("b", {}, answer), " ", make("small", {}, probability.toFixed(2)), make("br", {})] : [];
  const words = make("p", {}, make("b", {}, `${number} `), ...said, explanation);
  const pictured = photo && (event.heat_map || number === 1);
  const item = make("li", { className: pictured && answer ? "" : "words" }, words);
  if (pictured) item.prepend(lookAt(photo, event, number));
  field("steps").append(item);
  field("legend").hidden &&= !event.heat_map;
}

function conclude({ answer, explanation, confidence, stopped, truncated }) {
  show("status");
  show("answer", answer);
  show("explanation", /^\p{Ll}/u.test(explanation) ? `because ${explanation}` : explanation);
  const tags = [`confidence ${confidence.toFixed(2)}`, `stopped: ${stopped}`, ...(truncated ? ["truncated"] : [])];
  show("tags", ...tags.map((text) => make("span", { className: "tag" }, text)));
}

async function ask() {
  running.abort();
  running = new AbortController();
  for (const id of ["answer", "explanation", "tags"]) show(id);
  field("steps").replaceChildren();
  field("legend").hidden = true;
  show("status", "Thinking…");
  if (!field("model").value) await listModels();
  show("legend-text", `Heat map: ${field("model").selectedOptions[0].title}. A dashed box is the part that a pass enlarged.`);
  const body = new FormData();
  const choices = field("choices").value.split("\n").map((line) => line.trim()).filter(Boolean);
  const fields = { question: field("question").value, model: field("model").value, choices: JSON.stringify(choices) };
  for (const [name, value] of Object.entries({ ...fields, stream: true, heat_maps: true })) body.set(name, value);
  if (field("file").files.length) body.set("image", field("file").files[0]);
  let photo;
  for await (const event of eventsOf(await call("v1/explain", { method: "POST", body, signal: running.signal }))) {
    if (event.error) throw event.error;
    if (event.picture) photo = event;
    if (event.step) addStep(photo, event);
    if (event.result) conclude(event.result);
  }
}

function choose(files) {
  if (!files.length) return;
  field("file").files = files;
  URL.revokeObjectURL(field("preview").src);
  field("preview").src = URL.createObjectURL(files[0]);
  show("file-name", files[0].name);
  field("question").focus();
}

field("form").addEventListener("submit", (event) => {
  event.preventDefault();
  ask().catch((error) => error.name === "AbortError" || fail(error));
});
field("preview").addEventListener("load", () => (field("preview").hidden = false));
field("preview").addEventListener("error", () => (field("preview").hidden = true));
field("file").addEventListener("change", () => choose(field("file").files));
field("key").addEventListener("change", () => listModels().catch(fail));
document.addEventListener("paste", (event) => choose(event.clipboardData.files));
for (const kind of ["dragover", "dragleave", "drop"]) {
  document.addEventListener(kind, (event) => {
    event.preventDefault();
    field("drop").classList.toggle("over", kind === "dragover");
    if (kind === "drop") choose(event.dataTransfer.files);
  });
}
if (field("key").parentElement.hidden) listModels().catch(fail);
