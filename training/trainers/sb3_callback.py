"""Logging NCA metrics and images of a Stable-Baselines3 model during training."""

from collections.abc import Sequence

from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.logger import TensorBoardOutputFormat
from stable_baselines3.common.off_policy_algorithm import OffPolicyAlgorithm

from nca_envs.checks import check_int
from nca_envs.episode_env import EpisodeEnv
from nca_envs.frames import Frame
from nca_policies.brainca.base import TissuePolicy
from nca_policies.serialization.agent_file import as_agent

from ..evaluation.films import record_preview_film
from ..reports.tissue import VIEWS, draw_tissue
from ..runs.event_log import make_image_summary

_METRIC_KEYS = ("score", "recovery", "error", "accuracy", "alive", "gep", "ghc")
_DEFAULT_IMAGE_INTERVAL = 100_000
# An off-policy algorithm treats every step as a rollout, so this many steps count as one.
_OFF_POLICY_ROLLOUT_SIZE = 2048


class MetricsCallback(BaseCallback):
    """Records the final metrics of finished episodes in the model's logger, under `nca/`."""

    def _on_step(self) -> bool:
        for info in filter(None, self.locals["infos"]):
            if "episode" in info:
                for key in info.keys() & _METRIC_KEYS:
                    if key != "recovery" or info.get("damaged", True):
                        self.logger.record_mean(f"nca/{key}", info[key])
        return True

    def render_images(self) -> dict[str, Sequence[Frame]]:
        """Render a tissue's fire map and attention and, on an NCA env, one episode, whose score is also logged."""
        try:
            agent, record = as_agent(self.model)
            env = record.make_env()
        except ValueError:
            # Training is still valid if the env cannot be recreated, or the cell policy cannot be converted to a rule.
            env = None
        images: dict[str, Sequence[Frame]] = {}
        policy = self.model.policy
        if isinstance(policy, TissuePolicy) and "new_obs" in self.locals:
            states = self.locals.get("lstm_states")
            env_id = None if env is None else record.env_id
            for view in VIEWS:
                frame = draw_tissue(policy, self.locals["new_obs"], states and states.pi, view=view, env_id=env_id)
                images[f"tissue/{view.replace(' ', '_')}"] = [frame]
        if env is not None and isinstance(env.unwrapped, EpisodeEnv):
            preview = record_preview_film(agent, record, self.n_calls, f"after {self.num_timesteps:,} steps")
            self.logger.record("nca/film_score", preview.infos[-1]["score"])
            images["episode"] = preview.animation()
        return images


class TensorBoardCallback(MetricsCallback):
    """Adds images, and the NCA metrics of finished episodes under `nca/`, to the model's TensorBoard log.

    Images are logged after the first rollout, periodically, and at the end: on an NCA env, a film of one episode with
    deterministic actions, whose score is `nca/film_score`; for BraiNCA, the fire map and the attention weights.

    Args:
        every: the number of rollouts between images. Under SAC, TD3 and DQN, 2,048 steps count as one rollout.
            If None, images are logged every 100,000 steps.
    """

    def __init__(self, every: int | None = None) -> None:
        super().__init__()
        self.every = None if every is None else check_int("every", every, 1, 10**9)

    def _on_training_start(self) -> None:
        logs = [output for output in self.logger.output_formats if isinstance(output, TensorBoardOutputFormat)]
        if not logs:
            raise ValueError("TensorBoardCallback requires a model with `tensorboard_log` set, got None")
        # TensorBoard follows only a directory's newest event file, so a second writer would hide the model's scalars.
        self._writer = logs[0].writer
        self._next_image_step = 0

    def _get_image_interval(self) -> int:
        if self.every is None:
            return _DEFAULT_IMAGE_INTERVAL
        if isinstance(self.model, OffPolicyAlgorithm):
            return self.every * _OFF_POLICY_ROLLOUT_SIZE
        return self.every * self.locals["n_rollout_steps"] * self.model.n_envs

    def _on_rollout_end(self) -> None:
        if self.num_timesteps >= self._next_image_step:
            self._write_images()
            self._next_image_step = self.num_timesteps + self._get_image_interval()

    def _on_training_end(self) -> None:
        self._write_images()
        self.logger.dump(self.num_timesteps)

    def _write_images(self) -> None:
        for tag, frames in self.render_images().items():
            self._writer._get_file_writer().add_summary(make_image_summary(tag, frames), self.num_timesteps)
        self._writer.flush()
