const field = (id) => document.getElementById(id);
const filters = document.querySelector(".filters");

filters.addEventListener("submit", (event) => event.preventDefault());
filters.addEventListener("input", () => {
  const kind = field("kind").value;
  const [least, most] = [Number(field("least").value || 0), Number(field("most").value || 1)];
  const cards = [...field("gallery").children];
  for (const card of cards) {
    const confidence = Number(card.dataset.confidence);
    card.hidden = !card.dataset.kinds.includes(kind) || confidence < least || confidence > most;
  }
  field("shown").value = cards.filter((card) => !card.hidden).length;
});
