"""The messages that `nca train` prints beside its progress bar."""

from nca_envs.morphogenesis.rendering import render_on_checkerboard
from nca_envs.morphogenesis.task import PictureTask
from nca_policies.serialization.agent_file import AGENT_FILE

from ..runs.run import Callback, Run
from .output_directory import quote_path
from .terminal import print_image, print_note


class RunAnnouncer(Callback):
    """Prints the target and the paths of the run's files."""

    def on_start(self, run: Run) -> None:
        assert run.folder is not None
        self._directory = run.folder
        self._finished = False
        print_note(f"Watch with: tensorboard --logdir {quote_path(run.folder)}")
        if isinstance(run.trainer.task, PictureTask):
            print_image(render_on_checkerboard(run.trainer.task.picture))
            print_note(f"Target: {run.folder / 'target.png'}")

    def on_finish(self, run: Run) -> None:
        self._finished = True

    def on_close(self, run: Run) -> None:
        if self._finished:
            print_note(f"Saved {self._directory / AGENT_FILE}")
