"""Imports the peers from the folder that `make peers` fills, with no network."""

import importlib
import importlib.util
import os
import sys
from pathlib import Path
from unittest.mock import MagicMock

FOLDER = Path(os.environ.get("FASTCTR_PEERS") or Path(__file__).parents[1] / "build" / "peers")
ZOO_VARIABLE = "FASTCTR_FUXICTR_REPO"

# Modules that stand in during an import. The first would ask the network for a newer version. The others are
# large, and serve only data loading, metrics and logging.
_STAND_INS = {
    "deepctr_torch": ["deepctr_torch.utils"],
    "fuxictr": [
        "h5py",
        "polars",
        "ray",
        "ray.data",
        "ray.data.datasource",
        "ray.data.datasource.filename_provider",
    ],
    "recbole": ["torch.utils.tensorboard"],
}


class MissingPeer(Exception):
    pass


class MissingZoo(Exception):
    pass


def load(name):
    """A module of a peer."""
    if str(FOLDER) not in sys.path:
        sys.path.append(str(FOLDER))  # last, since FuxiCTR installs a package named `tests`
    peer = name.partition(".")[0]
    if importlib.util.find_spec(peer) is None:
        raise MissingPeer(f"{peer} is not installed: run `make peers`")
    stand_ins = [module for module in _STAND_INS.get(peer, []) if module not in sys.modules]
    sys.modules.update({module: MagicMock() for module in stand_ins})
    try:
        return importlib.import_module(name)
    finally:
        for module in stand_ins:
            del sys.modules[module]


def load_zoo(name):
    """A model from a checkout of reczoo/FuxiCTR. No package holds these."""
    if not os.environ.get(ZOO_VARIABLE):
        raise MissingZoo(f"{ZOO_VARIABLE} does not name a checkout of reczoo/FuxiCTR")
    load("fuxictr.pytorch.models")
    if (module := f"fuxictr_zoo_{name}") not in sys.modules:
        files = Path(os.environ[ZOO_VARIABLE], "model_zoo").glob(f"**/src/{name}.py")
        (file,) = [file for file in files if "fuxictr.pytorch" in file.read_text()]
        spec = importlib.util.spec_from_file_location(module, file)
        sys.modules[module] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules[module])
    return getattr(sys.modules[module], name)
