"""The `train` function."""

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from nca_envs.checks import check_choice, check_int

from .evaluation.periodic import add_default_evaluation
from .recipes import RECIPES
from .runs.callbacks import Checkpointing, Progress, TensorBoard
from .runs.checkpoint import check_interval, read_checkpoint
from .runs.cost import find_parents
from .runs.devices import resolve_device
from .runs.randomness import seed_global_rngs
from .runs.resuming import check_setting_hashes, hash_settings, restore_settings, restore_state
from .runs.run import Callback, Run
from .runs.run_directory import PathLike, check_unused, create_run_directory, lock_directory, resolve_resume, to_path
from .trainers import make_trainer
from .trainers.task_setup import check_alive


def train(
    recipe: str,
    *,
    out: PathLike | None = None,
    resume: PathLike | None = None,
    progress: bool = True,
    callbacks: Sequence[Callback] = (),
    checkpoint_seconds: float = 10,
    **settings: Any,
) -> Run:
    """Train an agent from a recipe. The state of the global random generators is preserved.

    Example:
        ```python
        run = train("regenerate", target="starfish", updates=2000)
        evaluate(run.agent)
        ```

    Args:
        recipe: a name from `RECIPES`, such as "regenerate" or "lander".
        out: a new or empty directory for the agent, checkpoint and TensorBoard log. If None, nothing is written.
        resume: the directory of an interrupted run. Only settings that were objects or module:name references must
            be passed again, unchanged.
        progress: show a progress bar and notes.
        callbacks: custom `Callback` instances, which are called after every update. A `PeriodicEvaluation` among
            them replaces the default one.
        checkpoint_seconds: the interval between writes of the agent and the checkpoint.
        **settings: overrides of the recipe's settings, such as `target`, `damage`, `loss`, `rule` or `updates`.
            Values may be strings, paths, Pillow images, arrays, functions, classes or instances.

    Returns:
        The run, with its `agent` and its `history`.

    Raises:
        ValueError: if a setting is invalid or differs from the resumed run's. Nothing is written in that case.
        FloatingPointError: if training diverges.
        TrainingFailedError: if no cell stays alive under the trained rule.
    """
    defaults = RECIPES[check_choice("recipe", recipe, RECIPES)].settings
    run_settings = defaults.changed(settings)
    run_settings.check_given(settings)
    check_interval(checkpoint_seconds)
    directory = to_path(out) if resume is None else resolve_resume(out, resume)
    if resume is None:
        check_unused(directory)

    with contextlib.ExitStack() as stack:
        checkpoint = None
        if directory is not None and resume is not None:
            stack.enter_context(lock_directory(directory))
            checkpoint = read_checkpoint(directory, recipe)
            run_settings = restore_settings(checkpoint, defaults, settings)
        seed = check_int("seed", run_settings.seed, 0, 999_999)
        stack.enter_context(seed_global_rngs(seed, resolve_device(run_settings.device)))
        stack.enter_context(torch.enable_grad())

        all_callbacks = [*callbacks, Progress()] if progress else list(callbacks)
        if directory is not None:
            all_callbacks = [Checkpointing(directory, checkpoint_seconds), TensorBoard(directory), *all_callbacks]
        all_callbacks = add_default_evaluation(all_callbacks)
        # These must precede `make_trainer`, which may mutate objects among the settings.
        parents = find_parents(run_settings)
        setting_hashes = {} if directory is None else hash_settings(run_settings)
        if checkpoint is not None:
            check_setting_hashes(checkpoint, setting_hashes)
        run = Run(recipe, run_settings, make_trainer(run_settings), all_callbacks, directory)
        run.parents = parents
        run.setting_hashes = setting_hashes
        if checkpoint is not None:
            restore_state(run, checkpoint)
        elif directory is not None:
            stack.enter_context(create_run_directory(directory))
        run.carry_out()
        check_alive(run)
    return run
