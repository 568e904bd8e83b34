from .adding import Added as Added
from .adding import add as add
from .building import build as build
from .entries import read_entry as read_entry
from .verifying import Verdict as Verdict
from .verifying import Verification as Verification
from .verifying import verify as verify
