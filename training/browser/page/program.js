// Interprets the instructions that program.py traces. A register holds one value for each cell of a block.

const BLOCK_SIZE = 32; // A multiple of 4.

// Formula 7.1.26 of Abramowitz and Stegun, with an absolute error below 1.5e-7.
function erf(x) {
  const t = 1 / (1 + 0.3275911 * Math.abs(x));
  const series = t * (0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429))));
  return Math.sign(x) * (1 - series * Math.exp(-x * x));
}

// One `switch` runs several times as fast as a table of functions, whose calls cannot be inlined.
function applyOperation(operation, a, b) {
  switch (operation) {
    case "add": return a + b;
    case "relu": return (a + Math.abs(a)) / 2;
    case "sub": return a - b;
    case "mul": return a * b;
    case "div": return a / b;
    default: return applyRareOperation(operation, a, b);
  }
}

function applyRareOperation(operation, a, b) {
  switch (operation) {
    case "gelu": return (a * (1 + erf(a * Math.SQRT1_2))) / 2;
    case "tanh": return 1 - 2 / (1 + Math.exp(2 * a));
    case "sigmoid": return 1 / (1 + Math.exp(-a));
    case "silu": return a / (1 + Math.exp(-a));
    case "elu": return a > 0 ? a : b * Math.expm1(a);
    case "leaky_relu": return a > 0 ? a : b * a;
    case "exp": return Math.exp(a);
    case "maximum": return Math.max(a, b);
    case "sqrt": return Math.sqrt(a);
    case "sin": return Math.sin(a);
    case "cos": return Math.cos(a);
    default: throw new Error(`unknown operation ${operation}`);
  }
}

function runElementwise(buffer, { operation, operands, firstOutput }, cellCount) {
  const [left, right = left] = operands;
  for (let i = 0; i < left.length; i++) {
    const a = left[i] * BLOCK_SIZE, b = right[i] * BLOCK_SIZE, outputOffset = (firstOutput + i) * BLOCK_SIZE;
    for (let cell = 0; cell < cellCount; cell++) {
      buffer[outputOffset + cell] = applyOperation(operation, buffer[a + cell], buffer[b + cell]);
    }
  }
}

// Multiplies in tiles of 2 matrix rows by 4 cells, so that each loaded value is reused.
function runLinear(buffer, { operands: [inputs], firstOutput }, { rowCount, columnCount, values }, cellCount) {
  for (let vector = 0; vector * columnCount < inputs.length; vector++) {
    const inputOffset = vector * columnCount;
    for (let row = 0; row < rowCount; row += 2) {
      const nextRow = Math.min(row + 1, rowCount - 1);
      const upperOffset = row * columnCount, lowerOffset = nextRow * columnCount;
      for (let cell = 0; cell < cellCount; cell += 4) {
        let u0 = 0, u1 = 0, u2 = 0, u3 = 0, l0 = 0, l1 = 0, l2 = 0, l3 = 0;
        for (let column = 0; column < columnCount; column++) {
          const offset = (inputs[inputOffset + column] * BLOCK_SIZE + cell) | 0;
          const x0 = buffer[offset], x1 = buffer[offset + 1], x2 = buffer[offset + 2], x3 = buffer[offset + 3];
          const u = values[upperOffset + column], l = values[lowerOffset + column];
          u0 += u * x0; u1 += u * x1; u2 += u * x2; u3 += u * x3;
          l0 += l * x0; l1 += l * x1; l2 += l * x2; l3 += l * x3;
        }
        let outputOffset = (firstOutput + vector * rowCount + row) * BLOCK_SIZE + cell;
        buffer[outputOffset] = u0; buffer[outputOffset + 1] = u1;
        buffer[outputOffset + 2] = u2; buffer[outputOffset + 3] = u3;
        outputOffset += (nextRow - row) * BLOCK_SIZE;
        buffer[outputOffset] = l0; buffer[outputOffset + 1] = l1;
        buffer[outputOffset + 2] = l2; buffer[outputOffset + 3] = l3;
      }
    }
  }
}

// The cells that share one program, and that program's register buffer.
class CellGroup {
  constructor({ cellIndices, neighborhoods, program }, matrices) {
    Object.assign(this, { cellIndices, neighborhoods, program, matrices });
    this.buffer = new Float64Array(program.registerCount * BLOCK_SIZE);
    const { registers, values } = program.constants;
    registers.forEach((register, i) => this.buffer.fill(values[i], register * BLOCK_SIZE, (register + 1) * BLOCK_SIZE));
  }

  // Writes the update of each cell in `activeMask` to `updates`. `states` and `updates` have `stride` values per cell.
  computeUpdates(states, stride, activeMask, updates) {
    const memberIndices = [];
    for (let i = 0; i < this.cellIndices.length; i++) if (activeMask[this.cellIndices[i]]) memberIndices.push(i);
    for (let start = 0; start < memberIndices.length; start += BLOCK_SIZE) {
      this.runBlock(memberIndices.slice(start, start + BLOCK_SIZE), states, stride, updates);
    }
  }

  runBlock(memberIndices, states, stride, updates) {
    const { buffer, cellIndices, program: { inputs, instructions, outputs } } = this;
    const cellCount = memberIndices.length;
    for (let i = 0; i < inputs.registers.length; i++) {
      const sourceIndices = this.neighborhoods[inputs.slots[i]], channel = inputs.channels[i];
      const offset = inputs.registers[i] * BLOCK_SIZE;
      for (let k = 0; k < cellCount; k++) buffer[offset + k] = states[sourceIndices[memberIndices[k]] * stride + channel];
    }
    for (const instruction of instructions) {
      const { operation, matrix } = instruction;
      if (operation === "linear") runLinear(buffer, instruction, this.matrices[matrix], cellCount);
      else runElementwise(buffer, instruction, cellCount);
    }
    for (let k = 0; k < cellCount; k++) {
      const offset = cellIndices[memberIndices[k]] * stride;
      for (let channel = 0; channel < outputs.length; channel++) {
        updates[offset + channel] = buffer[outputs[channel] * BLOCK_SIZE + k];
      }
    }
  }
}
