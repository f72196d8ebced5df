"""What JAX, flax and optax have put in pickles over the years, read without any of them."""

from typing import Any

from relume.foreign import Call, Unpickler
from relume.plugin import Array, Fields

_OPTAX_FIELDS = {
    "AddNoiseState": "count rng_key",
    "ApplyEvery": "count grad_acc",
    "ApplyIfFiniteState": "notfinite_count last_finite total_notfinite inner_state",
    "EmaState": "count ema",
    "FactoredState": "count v_row v_col v",
    "InjectHyperparamsState": "count hyperparams inner_state",
    "InjectStatefulHyperparamsState": "count hyperparams hyperparams_states inner_state",
    "LookaheadParams": "fast slow",
    "LookaheadState": "fast_state steps_since_sync",
    "MaskedState": "inner_state",
    "MultiStepsState": "mini_step gradient_step inner_opt_state acc_grads skip_state",
    "MultiTransformState": "inner_states",
    "PartitionState": "inner_states",
    "ScaleByAdaDeltaState": "e_g e_x",
    "ScaleByAdamState": "count mu nu",
    "ScaleByAmsgradState": "count mu nu nu_max",
    "ScaleByBeliefState": "count mu nu",
    "ScaleByLionState": "count mu",
    "ScaleByNovogradState": "count mu nu",
    "ScaleByRStdDevState": "mu nu",
    "ScaleByRmsState": "nu",
    "ScaleByRssState": "sum_of_squares",
    "ScaleByScheduleState": "count",
    "TraceState": "trace",
    "WrappedScheduleState": "count",
    "ZeroNansState": "found_nan",
}
"""A named tuple's pickle holds no names. One that is not listed here is read by position."""
_OPTAX_MODULES = (
    "_src.combine",
    "_src.constrain",
    "_src.factorized",
    "_src.lookahead",
    "_src.schedule",
    "_src.transform",
    "_src.wrappers",
    "schedules._inject",
    "schedules.inject",
    "transforms._accumulation",
    "transforms._adding",
    "transforms._combining",
    "transforms._conditionality",
    "transforms._constraining",
    "transforms._masking",
)
"""Where one release of optax or another has defined them."""
_KEY_TAGS = {"fry": "threefry2x32", "urbg": "unsafe_rbg"}


def _array(call: Call, unpickler: Unpickler) -> object:
    function, args, state, description = call.args
    array = unpickler.read(Call(function.name, args, state))
    if isinstance(array, Array):
        # One immutable array under two names is not a tie.
        array.framework, array.storage = "jax", None
        array.variant = "weak" if unpickler.read(description).get("weak_type") else ""
    return array


def _key(call: Call, unpickler: Unpickler) -> object:
    fields = unpickler.fields(call)
    array, algorithm = fields["_base_array"], fields.get("_impl") or fields["impl"]
    # The algorithm is a named tuple: a shape, four functions, and then its name. Older releases
    # have a short tag in place of the name.
    name = algorithm[5]
    array.variant = "key:" + _KEY_TAGS.get(name, name)
    return array


def _frozen_dict(call: Call, unpickler: Unpickler) -> object:
    fields = unpickler.fields(call)
    return dict(fields if call.args else fields["_dict"])


def _optax_state(call: Call, unpickler: Unpickler) -> Any:
    _, _, class_name = call.name.partition(":")
    names = _OPTAX_FIELDS[class_name].split()
    values = unpickler.read(call.args)
    if len(values) > len(names):
        # It has fields that are not known here, so it is read by position.
        return values
    fields = Fields(zip(names, values, strict=False))
    fields.kind = call.name
    return fields


RULES = {
    "jax._src.array:_reconstruct_array": _array,
    "jax.experimental.array:_reconstruct_array": _array,
    "jax._src.device_array:reconstruct_device_array": _array,
    "jax._src.prng:PRNGKeyArray": _key,
    "jax._src.prng:PRNGKeyArrayImpl": _key,
    "jax._src.random.prng:PRNGKeyArray": _key,
    "flax.core.frozen_dict:FrozenDict": _frozen_dict,
    **{
        f"optax.{module}:{name}": _optax_state
        for module in _OPTAX_MODULES
        for name in _OPTAX_FIELDS
    },
}
