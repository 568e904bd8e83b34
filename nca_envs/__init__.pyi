from .morphogenesis.target import load_target as load_target
from .registration import ENV_IDS as ENV_IDS
from .registration import PARALLEL_IDS as PARALLEL_IDS
from .substrate.world import Substrate as Substrate
from .views.blueprint import BlueprintVecEnv as BlueprintVecEnv
from .views.parallel import parallel_env as parallel_env
from .views.sb3 import BatchVecEnv as BatchVecEnv
from .views.sb3 import CellVecEnv as CellVecEnv
