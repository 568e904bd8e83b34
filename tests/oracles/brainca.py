"""BraiNCA's equations term by term, with nothing factored or folded: per cell, and on whole arrays."""

import torch
import torch.nn.functional as F


def _apply_two_layers(net, x):
    return net.second(F.gelu(net.first(x)))


def _score(attention, self_state, other):
    other = torch.cat([other[..., : attention.audible], other[..., attention.audible + attention.private :]], -1)
    weight = torch.cat([attention.own.weight, attention.other.weight], 1)
    return F.gelu(F.linear(torch.cat([self_state, other], -1), weight, attention.own.bias)) @ attention.score


def _get_direction_bias(attention):
    return 0 if attention.lean is None else attention.lean


def _compute_refined_state(cell, state, z, broadcast=()):
    """`broadcast` holds (input, layer) pairs that join z in the message MLP's input."""
    if hasattr(cell, "update"):  # A custom cell.
        inputs = torch.cat([*z, *(x for x, _ in broadcast)])[cell.channels :]
        return cell.update(inputs[None], state[None])[0]
    weight = torch.cat([cell.message[0].weight, *(layer.weight for _, layer in broadcast)], 1)
    message = F.linear(torch.cat([*z, *(x for x, _ in broadcast)], -1), weight, cell.message[0].bias)
    for layer in cell.message[1:]:
        message = layer(F.gelu(message))
    hidden = cell.gru(message.reshape(-1, message.shape[-1]), state.reshape(-1, cell.channels)).view_as(state)
    return hidden + _apply_two_layers(cell.refine, hidden)


def _fuse_messages(cell, local, distant):
    return [local] if distant is None else [local + distant] if cell.fusion == "sum" else [local, distant]


def _aggregate_messages(attention, self_state, sources, weight_log):
    """Aggregate the messages of `sources`, and append the attention weights to `weight_log`."""
    if not sources:
        return self_state.new_zeros(attention.audible)
    weights = torch.stack([_score(attention, self_state, other) for other in sources])
    weights = (weights + _get_direction_bias(attention)).softmax(0)
    weight_log += weights.tolist()
    return sum(weight * other[: attention.audible] for weight, other in zip(weights, sources, strict=True))


def _compute_straight_through(affinity, target, messages):
    """Return zero, with the gradient of the affinity-weighted mean of the other cells' messages."""
    sources = [cell for cell in range(len(messages)) if cell != target]
    weights = affinity[target, sources].softmax(0)
    blend = sum(weight * messages[cell].detach() for weight, cell in zip(weights, sources, strict=True))
    return blend - blend.detach()


def update_per_cell(
    cell, states, contexts, *, radius, edges=None, cut=(), broadcast=lambda coord: (),
    dead=(), severed=(), affinity=None, attention=None,
):  # fmt: skip
    """`states` and `contexts` map a cell's (row, col) to a vector, and `edges` to its long-range sources.

    `cut` lists lesioned cells, `dead` damaged cells, and `severed` local (target, source) coordinate pairs.
    The dict `attention` is filled with each cell's weights.
    """
    extended = {coord: torch.cat([state, contexts[coord]]) for coord, state in states.items()}
    outputs = {coord: vector * (coord not in dead) for coord, vector in extended.items()}
    active = {coord: vector for coord, vector in outputs.items() if coord not in cut}
    refined = {}
    for index, ((row, col), self_state) in enumerate(extended.items()):
        span = range(-radius, radius + 1)
        coords = [(row + r, col + c) for r in span for c in span if r or c]
        neighbors = [
            active[p] if p in active and ((row, col), p) not in severed else 0 * self_state.detach() for p in coords
        ]
        weight_log = [] if attention is None else attention.setdefault((row, col), [])
        local, distant = _aggregate_messages(cell.local, self_state, neighbors, weight_log), None
        if edges is not None:
            distant = _aggregate_messages(
                cell.long_range, self_state, [active[p] for p in edges[row, col] if p in active], weight_log
            )
        if affinity is not None:
            distant = distant + _compute_straight_through(
                affinity, index, [x[: cell.message_size] for x in outputs.values()]
            )
        refined[row, col] = _compute_refined_state(
            cell, states[row, col], [self_state, *_fuse_messages(cell, local, distant)], broadcast((row, col))
        )
    return refined


def get_long_range_sources(tissue, coords):
    if tissue.learned is not None:
        rows = [
            sorted(set(range(len(row))) - {cell}, key=lambda other, row=row: -row[other])[: tissue.learned.edges]
            for cell, row in enumerate(tissue.learned.affinity.tolist())
        ]
    elif tissue.wiring is not None:
        rows = tissue.wiring.tolist()
    else:
        return None
    return {coord: [coords[i] for i in row if i >= 0] for coord, row in zip(coords, rows, strict=True)}


def _find_updating_cells(policy, observation, coords):
    """Return the coordinates of the updating cells per inner step, using Python integers, which cannot overflow."""
    steps, clock, prime = policy.settings["inner_steps"], policy.tissue.clock, 2**31 - 1
    if clock is None:
        return [coords] * steps
    seed = sum(int(x * 2**16) * (48_271 * i) ** 2 for i, x in enumerate(observation.tolist(), 1)) % prime
    updating = [[] for _ in range(steps)]
    for coord, factor, offset in zip(coords, clock.factors[:, 0].tolist(), clock.offsets[:, 0].tolist(), strict=True):
        state = seed
        for step in range(steps):
            state = (state**2 + offset) * factor % prime
            updating[step] += [coord] * (state / prime < policy.settings["update_rate"])
    return updating


def _find_damaged_cells(damage, coords, shape):
    row, col, fraction = damage.tolist()
    by_distance = sorted(coords, key=lambda p: (p[0] + 0.5 - row * shape[0]) ** 2 + (p[1] + 0.5 - col * shape[1]) ** 2)
    return by_distance[: round(fraction * len(coords))]


def _scale_inputs(policy, observation):
    if policy.settings["input_scaling"] == "linear":
        return observation
    return observation * (0.1 + observation.abs()) ** -0.5


def _get_sensory_inputs(controller, observation, index):
    """Return one cell's (input, layer) pairs. The layers are None for a custom cell."""
    sensors = controller.tissue.sensors
    received = [(observation * (1 if sensors is None else sensors[index]), getattr(controller, "observe", None))]
    if controller.tissue.tagged:
        received.append((sensors[index], getattr(controller, "tag", None)))
    if controller.tissue.roles is not None:
        role = [float(controller.tissue.regions[index] == region) for region in range(len(controller.tissue.voters))]
        received.append((torch.tensor(role), getattr(controller, "role", None)))
    return received


def _compute_vote(logits):
    weights = [x.softmax(0)[1] for x in logits]
    return sum(w * x[1] for w, x in zip(weights, logits, strict=True)) / sum(weights) if logits else torch.tensor(0.0)


def compute_votes_per_cell(policy, observations, actions=None, *, damage=None, severed=(), attention=None):
    """Return the regions' logits at each step of one episode. With one-hot `actions`, the state is recurrent.

    `damage` has a row for each step. For `severed` and `attention`, see `update_per_cell`.
    """
    controller, tissue, settings = policy.controller, policy.tissue, policy.settings
    layout, zeros = tissue.layout, torch.zeros(settings["channels"])
    height, width = layout.shape
    coords = [(row, col) for row in range(height) for col in range(width) if layout[row, col] != -1]
    cut = [coords[i] for i in settings["lesion"]]
    structure = {"radius": settings["neighbourhood"] // 2, "edges": get_long_range_sources(tissue, coords), "cut": cut}
    structure |= {"severed": severed, "affinity": tissue.learned and tissue.learned.affinity, "attention": attention}
    votes = []
    for step, observation in enumerate(observations):
        if step == 0 or actions is None:
            states, fired = dict.fromkeys(coords, zeros), dict.fromkeys(coords, 0.0)
        feedback = [] if actions is None else [(actions[step - 1] * (step > 0), getattr(controller, "recall", None))]
        contexts = {
            (r, c): torch.tensor([fired[r, c], (2 * r + 1) / height - 1, (2 * c + 1) / width - 1]) for r, c in coords
        }
        features = _scale_inputs(policy, observation)
        inputs = {coord: _get_sensory_inputs(controller, features, i) + feedback for i, coord in enumerate(coords)}
        dead = [] if damage is None else _find_damaged_cells(damage[step], coords, layout.shape)
        refined = dict.fromkeys(coords, zeros)
        for updating in _find_updating_cells(policy, observation, coords):
            new = update_per_cell(controller.cell, states, contexts, broadcast=inputs.get, dead=dead, **structure)
            refined = refined | {coord: new[coord] for coord in updating}
            states = states | {coord: controller.project(new[coord]) for coord in updating}
        logits = {
            coord: controller.scale * _apply_two_layers(controller.act, state) for coord, state in refined.items()
        }
        fired = {coord: float(fire > noop and coord not in dead) for coord, (noop, fire) in logits.items()}
        states |= dict.fromkeys(dead, zeros)
        voters = [p for p in coords if p not in cut + dead]
        votes.append(
            torch.stack([_compute_vote([logits[p] for p in voters if layout[p] == r]) for r in range(layout.max() + 1)])
        )
    return torch.stack(votes)


def _aggregate_on_arrays(attention, self_state, table, channels):
    sources = F.pad(self_state, (0, 0, 0, 1))[:, table]
    scores = _score(attention, self_state[:, :, None].expand_as(sources), sources).masked_fill(table < 0, -1e30)
    return ((scores + _get_direction_bias(attention)).softmax(2)[..., None] * sources[..., :channels]).sum(2)


def update_on_arrays(cell, tissue, state, context, broadcast=()):
    self_state = torch.cat([state, context], -1)
    local = _aggregate_on_arrays(cell.local, self_state, tissue.neighbours, cell.channels)
    distant = (
        None
        if tissue.wiring is None
        else _aggregate_on_arrays(cell.long_range, self_state, tissue.wiring, cell.channels)
    )
    return _compute_refined_state(cell, state, [self_state, *_fuse_messages(cell, local, distant)], broadcast)


def compute_votes_on_arrays(policy, observations, actions=None):
    """As `compute_votes_per_cell`, for (steps, B, O) observations and an intact tissue in which every cell senses."""
    controller, tissue, batch = policy.controller, policy.tissue, observations.shape[1]
    regions = F.one_hot(torch.from_numpy(tissue.regions)).float()
    votes = []
    for step, observation in enumerate(observations):
        if step == 0 or actions is None:
            state, fired = (
                torch.zeros(batch, tissue.cells, controller.cell.channels),
                torch.zeros(batch, tissue.cells, 1),
            )
        inputs = [(_scale_inputs(policy, observation), controller.observe)]
        inputs += [] if actions is None else [(actions[step - 1] * (step > 0), controller.recall)]
        broadcast = [(x[:, None].expand(-1, tissue.cells, -1), layer) for x, layer in inputs]
        context = torch.cat([fired, tissue.positions.expand(batch, -1, -1)], -1)
        for _ in range(controller.inner_steps):
            refined = update_on_arrays(controller.cell, tissue, state, context, broadcast)
            state = controller.project(refined)
        logits = _apply_two_layers(controller.act, refined)
        fired, confidence = (logits[..., 1:] > logits[..., :1]).float(), logits.softmax(-1)[..., 1]
        votes.append((confidence * logits[..., 1]) @ regions / (confidence @ regions))
    return torch.stack(votes)


def run_pattern_on_arrays(rule, grid, steps):
    state = grid.flatten(2).mT
    for _ in range(steps):
        state = update_on_arrays(rule.cell, rule.tissue, state, state[..., :0])
    return state.mT.view_as(grid)
