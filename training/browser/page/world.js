// The grid and its physics. Cell indices are row-major from 1; index 0 is the zero padding outside the grid.

const HEALING_STEPS = 200; // How long a wound counts as part of the organism.

function clip(value, bound) {
  return Math.max(-bound, Math.min(bound, value));
}

function sampleStandardNormal() {
  return Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
}

class World {
  constructor(data) {
    this.data = data;
    this.cellCount = data.height * data.width;
    this.stride = data.channels + data.inputChannels; // A cell's state channels, then its input channels.
    this.states = new Float32Array((this.cellCount + 1) * this.stride);
    this.updates = new Float32Array(this.states.length);
    this.damageSteps = new Float64Array(this.cellCount + 1); // The step of each cell's latest wound.
    this.groups = data.rule.groups.map((group) => new CellGroup(group, data.rule.matrices));
    this.goalIndex = data.initialGoalIndex;
    this.loadSetup(0);
  }

  // Restarts from the grid and the inputs of one of the task's episodes.
  loadSetup(setupIndex) {
    this.setupIndex = setupIndex;
    this.writeChannels(this.data.channels, this.data.setups[setupIndex].inputs);
    this.reset();
  }

  // Restarts from `grid`, a flat array in the env's layout (channels, height, width).
  reset(grid = this.data.setups[this.setupIndex].grid) {
    this.writeChannels(0, grid);
    this.damageSteps.fill(-Infinity);
    this.steps = 0;
    this.needsRender = true;
  }

  setGoal(goalIndex) {
    this.goalIndex = goalIndex;
    this.writeChannels(this.data.channels, this.data.goals[goalIndex].inputs);
  }

  getInput(cell, channel) {
    return this.states[cell * this.stride + this.data.channels + channel];
  }

  setInput(cell, channel, value) {
    this.states[cell * this.stride + this.data.channels + channel] = value;
    if (this.isWall(cell)) this.clearCell(cell);
    this.needsRender = true;
  }

  // Returns whether the inputs keep `cell` dead, as under FixedMaskPhysics.
  isWall(cell) {
    return this.data.physics.hasInputMask && !(this.getInput(cell, 0) > 0);
  }

  writeChannels(firstChannel, planes) {
    for (let i = 0; i < planes.length; i++) {
      this.states[((i % this.cellCount) + 1) * this.stride + firstChannel + Math.floor(i / this.cellCount)] = planes[i];
    }
  }

  // Returns the states as a flat array in the env's layout.
  grid() {
    const readState = (_, i) => this.states[((i % this.cellCount) + 1) * this.stride + Math.floor(i / this.cellCount)];
    return Float32Array.from({ length: this.data.channels * this.cellCount }, readState);
  }

  // Returns `mask` dilated by a 3×3 patch.
  dilateMask(mask) {
    const patchIndices = this.data.physics.patchIndices;
    const dilatedMask = new Uint8Array(this.cellCount + 1);
    for (let cell = 1; cell <= this.cellCount; cell++) {
      if (mask[cell]) for (let slot = 0; slot < 9; slot++) dilatedMask[patchIndices[(cell - 1) * 9 + slot]] = 1;
    }
    return dilatedMask;
  }

  alive() {
    const { alphaChannel, physics: { lifeThreshold } } = this.data;
    const matureMask = new Uint8Array(this.cellCount + 1);
    if (lifeThreshold === null) return matureMask.map((_, cell) => !this.isWall(cell));
    for (let cell = 1; cell <= this.cellCount; cell++) {
      matureMask[cell] = this.states[cell * this.stride + alphaChannel] > lifeThreshold ? 1 : 0;
    }
    return this.dilateMask(matureMask);
  }

  // Advances one step. `fire` is a row-major fire mask; by default it is sampled at `physics.fireRate`.
  step(fire) {
    const { states, updates, stride, data: { channels, physics } } = this;
    const aliveBefore = this.alive();
    // A dead cell's update is discarded, but its updated alpha decides whether a living neighbor survives.
    const activeMask = physics.lifeThreshold === null ? aliveBefore.slice() : this.dilateMask(aliveBefore);
    for (let cell = 1; cell <= this.cellCount; cell++) {
      if (activeMask[cell] && !(fire ? fire[cell - 1] : Math.random() < physics.fireRate)) activeMask[cell] = 0;
    }
    for (const group of this.groups) group.computeUpdates(states, stride, activeMask, updates);
    for (let cell = 1; cell <= this.cellCount; cell++) {
      if (!activeMask[cell]) continue;
      for (let i = cell * stride; i < cell * stride + channels; i++) {
        states[i] = clip(states[i] + clip(updates[i], physics.maxUpdate), physics.maxState);
      }
    }
    const aliveAfter = this.alive();
    for (let cell = 1; cell <= this.cellCount; cell++) {
      if (!(aliveBefore[cell] && aliveAfter[cell])) this.clearCell(cell);
      else if (physics.stateNoise) this.addNoise(cell);
    }
    this.steps++;
    this.needsRender = true;
  }

  getState(cell) {
    return this.states.subarray(cell * this.stride, cell * this.stride + this.data.channels);
  }

  clearCell(cell) {
    for (let channel = 0; channel < this.data.channels; channel++) this.states[cell * this.stride + channel] = 0;
  }

  addNoise(cell) {
    const { stateNoise, maxState } = this.data.physics;
    const state = this.getState(cell);
    if (!state.some(Boolean)) return;
    state.set(state.map((value) => clip(value + stateNoise * sampleStandardNormal(), maxState)));
  }

  // Returns the index of the cell at (`row`, `column`), or 0 outside the grid.
  getCellIndex(row, column) {
    const { height, width, physics } = this.data;
    if (physics.torus) return ((row + height) % height) * width + ((column + width) % width) + 1;
    return row < 0 || row >= height || column < 0 || column >= width ? 0 : row * width + column + 1;
  }

  // Returns the indices of the grid's cells within `radius` of (`row`, `column`).
  getDiscIndices(row, column, radius) {
    const cellIndices = [];
    const maxOffset = Math.floor(radius);
    for (let rowOffset = -maxOffset; rowOffset <= maxOffset; rowOffset++) {
      for (let columnOffset = -maxOffset; columnOffset <= maxOffset; columnOffset++) {
        const cell = this.getCellIndex(row + rowOffset, column + columnOffset);
        if (cell && Math.hypot(rowOffset, columnOffset) <= radius) cellIndices.push(cell);
      }
    }
    return cellIndices;
  }

  wound(row, column, radius) {
    const cellIndices = this.getDiscIndices(row, column, radius);
    // A disc that erases nothing leaves no wound to heal.
    const hasState = cellIndices.some((cell) => this.getState(cell).some(Boolean));
    for (const cell of cellIndices) {
      this.clearCell(cell);
      if (hasState) this.damageSteps[cell] = this.steps;
    }
    this.needsRender = true;
  }

  // Returns whether a seed at (`row`, `column`) would be outside every healing wound, with no life within `radius`.
  // A seed that fails this test merges with the organism and deforms it.
  isVacant(row, column, radius) {
    const aliveMask = this.alive();
    if (!aliveMask.includes(1, 1)) return true;
    const isHealing = this.steps - this.damageSteps[this.getCellIndex(row, column)] < HEALING_STEPS;
    return !isHealing && !this.getDiscIndices(row, column, radius).some((cell) => aliveMask[cell]);
  }

  plant(row, column) {
    const { seeds } = this.data;
    for (const { rowOffset, columnOffset, state } of seeds[Math.floor(Math.random() * seeds.length)]) {
      const cell = this.getCellIndex(row + rowOffset, column + columnOffset);
      if (cell) this.getState(cell).set(state);
    }
    this.needsRender = true;
  }
}
