"""Gives a lane's settings to the user's functions, by the names of their parameters."""

import dataclasses
import functools
from collections.abc import Collection, Mapping
from typing import Any

from jaxgd.core.checks.inputs import bound_keywords, home_module, open_keywords
from jaxgd.problem.call import Call, record_role
from jaxgd.problem.optimizers import is_ready

OWN = ("seed", "batch_size", "steps", "epochs", "optimizer", "l1", "learning_rate")
"""The settings that are also options."""

_RUNNING = ("cost", "start", "model_state", "optimizer")  # the others only observe the run


def takers(name: str, call: Call) -> list[str]:
    """The roles that get the setting `name`. It may have a prefix, as in "cost.eps"."""
    prefix, _, keyword = str(name).rpartition(".")
    roles, in_optax = [], False
    for role, (function, taken) in call.functions.items():
        parameter, module = open_keywords(function, taken).get(keyword), home_module(function)
        if parameter is None:
            continue
        if role in _RUNNING:
            theirs = role == "optimizer" and module.startswith("optax.")
            # The solver gives an optimizer its rate, and optax means something else by a seed.
            own = role == "optimizer" and (name == "learning_rate" or (theirs and name in OWN))
            if prefix in ("", role) and not own:
                roles.append(role)
                in_optax |= theirs
        elif parameter.default is parameter.empty:
            roles += [role] * (prefix in ("", "cost"))
        elif not prefix and module != "jaxgd.costs":
            raise ValueError(
                f"{name} is one of the lane's settings, and the {role} has a default for it, so it "
                "is not clear which is meant. To give it the lane's value, remove the default. To "
                f"keep it fixed, as for a penalty, bind it: functools.partial(..., {name}=value)."
            )
    if in_optax and len(running := [role for role in roles if role in _RUNNING]) > 1:
        choices = " or ".join(f"'{role}.{keyword}'" for role in running)
        raise ValueError(f"Both the {' and the '.join(running)} take {name!r}: write {choices}.")
    return roles


def bind(call: Call, fixed: Mapping[str, Any], traced: Collection[str] = ()) -> Call:
    """The call whose functions have the `fixed` settings, and routes to the `traced` ones."""
    values: dict[str, dict[str, Any]] = {}
    routes: dict[str, dict[str, str]] = {}
    if call.first_length is not None and "steps" in fixed:
        fixed = {**fixed, "steps": call.first_length}
    # A prefixed name comes last, so that it wins.
    for name in sorted([*fixed, *traced], key=lambda name: "." in str(name)):
        roles, keyword = takers(name, call), str(name).rpartition(".")[2]
        if not roles and name not in OWN:
            raise _untaken(name, call)
        for role in roles:
            values.setdefault(role, {}).pop(keyword, None)
            routes.setdefault(role, {}).pop(keyword, None)
            if name in traced:
                routes[role][keyword] = name
            else:
                values[role][keyword] = fixed[name]
    return dataclasses.replace(_with_values(call, values), routes=routes)


def with_run_size(call: Call, steps: int | None, batch_size: int) -> Call:
    """Fills `steps` and `batch_size` where the start or the optimizer function needs them."""
    known = {"steps": steps if call.first_length is None else call.first_length}
    known["batch_size"] = batch_size or None
    values: dict[str, dict[str, Any]] = {}
    for role, (function, taken) in call.functions.items():
        parameters = open_keywords(function, taken) if role in _RUNNING[1:] else {}
        for name in known.keys() & parameters.keys() - call.route(role).keys():
            if parameters[name].default is not parameters[name].empty:
                continue
            if known[name] is None:
                raise ValueError(
                    f"The {role} function takes {name}, and this run has none: pass {name}=, or "
                    "bind it with functools.partial."
                )
            values.setdefault(role, {})[name] = known[name]
    return _with_values(call, values)


def _with_values(call: Call, values: Mapping[str, Mapping[str, Any]]) -> Call:
    if not any(values.values()):
        return call

    def bound(role: str, function: Any) -> Any:
        return functools.partial(function, **values[role]) if values.get(role) else function

    options = call.options
    record = {name: bound(record_role(name), f) for name, f in (options.record or {}).items()}
    optimizer, score = bound("optimizer", options.optimizer), bound("score", options.score)
    observers = {"score": score, "record": record}
    model_state = bound("model_state", options.model_state)
    lengths = [own["steps"] for own in values.values() if "steps" in own]
    return dataclasses.replace(
        call,
        cost=bound("cost", call.cost),
        start=bound("start", call.start),
        options=dataclasses.replace(
            options, optimizer=optimizer, model_state=model_state, **observers
        ),
        first_length=next((n for n in lengths if isinstance(n, int)), call.first_length),
    )


def _untaken(name: str, call: Call) -> ValueError:
    keyword, found = str(name).rpartition(".")[2], call.functions
    if role := next((r for r, (f, _) in found.items() if keyword in bound_keywords(f)), None):
        return ValueError(
            f"{keyword} is an axis, and is also bound to the {role} by functools.partial: keep one."
        )
    roles = (role for role in _RUNNING if role != "model_state" or role in found)
    offered = {role: open_keywords(*found[role]) if role in found else () for role in roles}
    known = "; ".join(f"the {r} takes {', '.join(k) or 'none'}" for r, k in offered.items())
    hint = " A ready optimizer takes none: pass its function, as in optimizer=optax.adam."
    return ValueError(
        f"Nothing takes the axis {name!r}: {known}; and jaxgd takes {', '.join(OWN)}."
        + hint * is_ready(call.options.optimizer)
    )
