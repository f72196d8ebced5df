"""The tools that people use today, each called as its own manual shows.

Making one imports its library and starts nothing, so that the process stays safe to fork.
"""

import pickle

import numpy as np


class _Peer:
    refusal = BaseException
    """Any exception counts as a refusal. DCP's own is not an `Exception`."""


class TorchSave(_Peer):
    def __init__(self):
        import torch

        self._torch = torch

    def _tensors(self, state):
        return {name: self._torch.from_numpy(array) for name, array in state.items()}

    def save(self, path, state, overwrite=True):
        self._torch.save(self._tensors(state), path)

    def load(self, path, like):
        return self._torch.load(path)


class Dcp(TorchSave):
    def __init__(self):
        super().__init__()
        import torch.distributed.checkpoint as dcp

        self._dcp = dcp

    def save(self, path, state, overwrite=True):
        self._dcp.save(self._tensors(state), checkpoint_id=path, no_dist=True)

    def load(self, path, like):
        target = self._tensors({name: np.zeros_like(array) for name, array in like.items()})
        self._dcp.load(target, checkpoint_id=path, no_dist=True)
        return target


class Safetensors(_Peer):
    def __init__(self):
        import safetensors.numpy

        self._library = safetensors.numpy

    def save(self, path, state, overwrite=True):
        self._library.save_file(state, path)

    def load(self, path, like):
        return self._library.load_file(path)


class Orbax(_Peer):
    def __init__(self):
        import orbax.checkpoint

        self._checkpointer = orbax.checkpoint.StandardCheckpointer

    def save(self, path, state, overwrite=True):
        with self._checkpointer() as checkpointer:
            checkpointer.save(path, state, force=True)

    def load(self, path, like):
        with self._checkpointer() as checkpointer:
            return checkpointer.restore(path, {n: np.zeros_like(a) for n, a in like.items()})


class TfCheckpoint(_Peer):
    def __init__(self):
        import tensorflow

        self._tf = tensorflow

    def save(self, path, state, overwrite=True):
        variables = {name: self._tf.Variable(array) for name, array in state.items()}
        self._tf.train.Checkpoint(**variables).write(str(path))

    def load(self, path, like):
        variables = {name: self._tf.Variable(np.zeros_like(a)) for name, a in like.items()}
        self._tf.train.Checkpoint(**variables).read(str(path)).assert_consumed()
        return variables


class Pickle(_Peer):
    def save(self, path, state, overwrite=True):
        with open(path, "wb") as file:
            pickle.dump(state, file)

    def load(self, path, like):
        return pickle.loads(path.read_bytes())


PEERS = {
    "torch.save": TorchSave,
    "DCP": Dcp,
    "safetensors": Safetensors,
    "Orbax": Orbax,
    "tf.train": TfCheckpoint,
    "pickle": Pickle,
}
