// Event handlers for the buttons, the help text, and the animation loop.

const BASE_STEPS_PER_SECOND = 60;
const MAX_FRAME_MILLISECONDS = 30; // Limits the step rate on a slow machine, to keep the page responsive.
const EPISODE_END_MILLISECONDS = 2000; // How long a looping page shows the last step before it restarts.
const LOOP_SPEED_EXPONENT = -2; // A looping page starts slower, because its episode is short.
const HELP_BY_EDIT = { paint: "Click or drag to draw or erase.", move: "Click or drag to move the nearest one." };

const getElement = (id) => document.getElementById(id);
const isPressed = (button) => button.getAttribute("aria-pressed") === "true";
const toggleButton = (button) => button.setAttribute("aria-pressed", !isPressed(button));

function connectButtons(world, renderer) {
  getElement("pause").onclick = () => toggleButton(getElement("pause"));
  getElement("reset").onclick = () => world.reset();
  getElement("hidden").disabled = world.data.channels === world.data.visibleChannels;
  getElement("hidden").onclick = () => {
    toggleButton(getElement("hidden"));
    renderer.setHiddenChannelsVisible(isPressed(getElement("hidden")));
    getElement("legend").hidden = !isPressed(getElement("hidden"));
  };
  getElement("next").hidden = world.data.setups.length === 1;
  getElement("next").onclick = () => world.loadSetup((world.setupIndex + 1) % world.data.setups.length);
  const goalNames = world.data.goals.map(({ name }) => name);
  addChoiceButtons(getElement("goals"), goalNames, world.goalIndex, (index) => world.setGoal(index));
}

// Adds a button for each of two or more `labels`, of which one is pressed.
function addChoiceButtons(container, labels, initialIndex, onChoice) {
  if (labels.length < 2) return;
  labels.forEach((label, index) => {
    const button = container.appendChild(document.createElement("button"));
    button.textContent = label;
    button.setAttribute("aria-pressed", index === initialIndex);
    button.onclick = () => {
      onChoice(index);
      for (const other of container.children) other.setAttribute("aria-pressed", other === button);
    };
  });
}

// Connects the pointer to the chosen tool: one for each input layer, and one that causes damage.
function connectTools(world, renderer) {
  const tools = [...world.data.inputLayers, null];
  let layer = tools[0];
  showHelp(world.data, layer);
  addChoiceButtons(getElement("tools"), tools.map((tool) => tool?.name ?? "Damage"), 0, (index) => {
    layer = tools[index];
    showHelp(world.data, layer);
  });
  connectPointers(world, renderer, () => layer);
}

function showHelp({ seeds, loopSteps }, layer) {
  const sentences = [HELP_BY_EDIT[layer?.edit] ?? "Click or drag to wound it."];
  if (seeds.length && layer === null) sentences.push("Click on empty space to plant a seed.");
  if (loopSteps !== null) sentences.push(`An episode lasts ${loopSteps} steps, and then restarts.`);
  getElement("help").textContent = sentences.join(" ");
}

function showLegend({ colorMap }) {
  const stops = colorMap.colors.map((color) => `rgb(${color})`);
  getElement("color-bar").style.background = `linear-gradient(to right, ${stops})`;
  getElement("color-min").textContent = `−${colorMap.limit}`;
  getElement("color-max").textContent = `+${colorMap.limit}`;
}

function formatStatus(world, stepRate, isPaused) {
  const { loopSteps } = world.data;
  const stepText = `Step ${world.steps.toLocaleString("en")}` + (loopSteps === null ? "" : ` of ${loopSteps}`);
  if (isPaused) return `${stepText}, paused.`;
  if (isEpisodeDone(world)) return `${stepText}, the end of the episode.`;
  return `${stepText}, up to ${Math.round(stepRate)} steps a second.`;
}

function isEpisodeDone(world) {
  return world.data.loopSteps !== null && world.steps >= world.data.loopSteps;
}

function startAnimationLoop(world, renderer) {
  let previousTime = performance.now();
  let pendingSteps = 0;
  let millisecondsSinceDone = 0;
  if (world.data.loopSteps !== null) getElement("speed").value = LOOP_SPEED_EXPONENT;

  function renderFrame() {
    const now = performance.now();
    const stepRate = BASE_STEPS_PER_SECOND * 2 ** getElement("speed").value;
    const isPaused = isPressed(getElement("pause"));
    const elapsedMilliseconds = isPaused ? 0 : now - previousTime;
    previousTime = now;

    const isDone = isEpisodeDone(world);
    millisecondsSinceDone = isDone ? millisecondsSinceDone + elapsedMilliseconds : 0;
    if (millisecondsSinceDone >= EPISODE_END_MILLISECONDS) world.reset();

    // Cap the backlog, so that the time spent in a background tab is not simulated.
    pendingSteps = Math.min(pendingSteps + (stepRate * elapsedMilliseconds) / 1000, 1 + stepRate / 4);
    if (isPaused || isDone) pendingSteps = 0;
    while (pendingSteps >= 1 && !isEpisodeDone(world) && performance.now() - now < MAX_FRAME_MILLISECONDS) {
      world.step();
      pendingSteps--;
    }

    renderer.render();
    const status = formatStatus(world, stepRate, isPaused);
    if (getElement("status").textContent !== status) getElement("status").textContent = status;
    requestAnimationFrame(renderFrame);
  }
  renderFrame();
}

// Scripts access the world as `await window.world`.
window.world = unpackJson(getElement("data").textContent).then((data) => {
  const world = new World(data);
  const renderer = new Renderer(getElement("grid"), getElement("tile-labels"), world);
  connectButtons(world, renderer);
  connectTools(world, renderer);
  showLegend(data);
  startAnimationLoop(world, renderer);
  return world;
});
