"""scikit-learn estimators. In all of them, `alpha` is the λ of `jaxgd.linalg.ridge`."""

import math
import numbers
import warnings
from typing import Any, ClassVar, Self

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxgd import linalg
from jaxgd.api.minimize import minimize
from jaxgd.core.extras import require
from jaxgd.core.linear import Linear
from jaxgd.linalg.backend import squares, stop_unless_finite
from jaxgd.linalg.data.placement import placed
from jaxgd.linalg.data.problems import Regression, penalty
from jaxgd.linalg.moments import recentred
from jaxgd.linalg.roots import compress
from jaxgd.results.fit import ConvergenceError
from jaxgd.solvers.optax_solver import is_sgd
from jaxgd.verdicts.status import Status

require("sklearn", "sklearn")

from sklearn import get_config  # noqa: E402
from sklearn.base import BaseEstimator, MultiOutputMixin, RegressorMixin  # noqa: E402
from sklearn.exceptions import ConvergenceWarning  # noqa: E402
from sklearn.metrics import check_scoring, r2_score  # noqa: E402
from sklearn.model_selection import check_cv  # noqa: E402
from sklearn.utils import check_array, get_tags  # noqa: E402
from sklearn.utils.metadata_routing import UNUSED, MetadataRouter, MethodMapping, process_routing  # noqa: E402
from sklearn.utils.validation import check_is_fitted, validate_data  # noqa: E402

__all__ = ["GradientDescentRegressor", "Ridge", "RidgeCV"]

_FLOATS: Any = (np.float64, np.float32)


class _LinearRegressor(RegressorMixin, BaseEstimator):
    def predict(self, X: Any) -> np.ndarray:
        check_is_fitted(self)
        X = validate_data(self, X, reset=False, accept_sparse="csr", dtype=_FLOATS)
        return X @ self.coef_.T + self.intercept_

    def _validated(self, X: Any, y: Any, weights: Any) -> tuple[Any, Any, Any]:
        """X is not searched for NaN here, since the fit finds one without a pass of its own."""
        tags = get_tags(self)
        X, y = validate_data(
            self,
            X,
            y,
            accept_sparse=tags.input_tags.sparse and "csr",
            multi_output=tags.target_tags.multi_output,
            dtype=_FLOATS,
            y_numeric=True,
            ensure_all_finite=False,
        )
        if isinstance(weights, numbers.Real):
            weights = np.full(X.shape[0], weights)
        if weights is not None:
            weights = check_array(weights, ensure_2d=False, input_name="sample_weight")
        Regression.of(X, y, weights).check_solvable()
        return X, y, weights

    def _adopt(self, model: Linear, dtype: Any) -> Self:
        coef = np.array(model.coef, dtype).T
        self.coef_ = coef[0] if coef.shape[:-1] == (1,) else coef
        self.intercept_ = 0.0 if model.intercept is None else np.array(model.intercept, dtype)[()]
        return self


class _ClosedForm(MultiOutputMixin, _LinearRegressor):
    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags


class Ridge(_ClosedForm):
    """`jaxgd.linalg.ridge`, in the place of scikit-learn's `Ridge`.

    Args:
        alpha: The penalty: one number, or one for each target.
        fit_intercept: Whether to fit one. It is never penalised.
    """

    def __init__(self, alpha: Any = 1.0, *, fit_intercept: bool = True) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._validated(X, y, sample_weight)
        alpha = np.squeeze(self.alpha)
        model = linalg.ridge(X, y, alpha, intercept=self.fit_intercept, weights=weights)
        return self._adopt(model, X.dtype)


class RidgeCV(_ClosedForm):
    """Ridge at the best of `alphas`, in the place of scikit-learn's `RidgeCV`.

    Args:
        scoring: With `cv`, any scorer, and by default R². For leave-one-out, None,
            "neg_mean_squared_error", "neg_root_mean_squared_error" or "r2".
        cv: None for exact leave-one-out, a count of folds, a splitter, or the splits themselves.
        alpha_per_target: Whether each target gets its own `alpha_`. For leave-one-out only.
    """

    __metadata_request__fit: ClassVar = {"groups": UNUSED}  # the splitter asks for them

    def __init__(
        self,
        alphas: Any = (0.1, 1.0, 10.0),
        *,
        fit_intercept: bool = True,
        scoring: Any = None,
        cv: Any = None,
        alpha_per_target: bool = False,
    ) -> None:
        self.alphas = alphas
        self.fit_intercept = fit_intercept
        self.scoring = scoring
        self.cv = cv
        self.alpha_per_target = alpha_per_target

    def fit(
        self, X: Any, y: Any, sample_weight: Any = None, groups: Any = None, **params: Any
    ) -> Self:
        """`groups` goes to the splitter, as `GroupKFold` needs. `params` need metadata routing."""
        X, y, weights = self._validated(X, y, sample_weight)
        alphas, options = np.atleast_1d(self.alphas), {"intercept": self.fit_intercept}
        for_splitter, for_scorer = self._routed(sample_weight=weights, groups=groups, **params)
        if self.cv is None:
            scores, known = self._leave_one_out(X, y, weights, alphas)
        else:
            scores = self._across_splits(X, y, weights, alphas, for_splitter, for_scorer)
            known = None
        if np.isnan(scores).any():
            raise ValueError("A held-out score is NaN, as R² is on one row: change cv or scoring.")
        self.alpha_, self.best_score_ = alphas[scores.argmax(0)], scores.max(0)
        if known is not None and np.all(known.lam == self.alpha_):
            return self._adopt(known.model, X.dtype)
        return self._adopt(linalg.ridge(X, y, self.alpha_, weights=weights, **options), X.dtype)

    def get_metadata_routing(self) -> Any:
        router: Any = MetadataRouter(owner=type(self).__name__).add_self_request(self)
        splitting = MethodMapping().add(caller="fit", callee="split")
        router.add(splitter=self.cv, method_mapping=splitting)
        if self.scoring is None or self.cv is None:  # then it scores by itself, with any weights
            return router
        scoring = MethodMapping().add(caller="fit", callee="score")
        return router.add(scorer=check_scoring(Ridge(), self.scoring), method_mapping=scoring)

    def _routed(self, **given: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """The keywords for the splitter, and those for the scorer."""
        given = {name: value for name, value in given.items() if value is not None}
        weights = {name: given[name] for name in given.keys() & {"sample_weight"}}
        if not get_config()["enable_metadata_routing"]:
            if unknown := given.keys() - {"sample_weight", "groups"}:
                raise ValueError(
                    f"fit takes {unknown.pop()} only under "
                    "sklearn.set_config(enable_metadata_routing=True)."
                )
            return {"groups": given.get("groups")}, weights
        routed: Any = process_routing(self, "fit", **given)
        scored = self.scoring is not None and self.cv is not None
        return routed["splitter"]["split"], routed["scorer"]["score"] if scored else weights

    def _leave_one_out(self, X: Any, y: Any, weights: Any, alphas: Any) -> tuple[Any, Any]:
        """The scores, and the outcome of `ridge_cv`."""
        rules = {
            None: lambda errors: -errors * (1 if weights is None else weights.mean()),
            "neg_mean_squared_error": lambda errors: -errors,
            "neg_root_mean_squared_error": lambda errors: -np.sqrt(errors),
            "r2": lambda errors: 1 - errors / _variance(y, weights).clip(1e-300),
        }
        if self.scoring not in rules:
            raise ValueError(
                f"Leave-one-out can score by {', '.join(map(repr, rules))}, but not by "
                f"{self.scoring!r}. For any other scoring, pass cv, as in cv=5."
            )
        if X.shape[0] == 1:
            raise ValueError("Leave-one-out needs more than 1 sample.")
        cv = _quiet_ridge_cv(
            X, y, alphas, intercept=self.fit_intercept, weights=weights, per_target=True
        )
        scores = rules[self.scoring](cv.errors.reshape(len(alphas), -1))
        return scores if self.alpha_per_target and scores.shape[1] > 1 else scores.mean(1), cv

    def _across_splits(
        self, X: Any, y: Any, weights: Any, alphas: Any, for_splitter: Any, for_scorer: Any
    ) -> Any:
        """The mean of each split's scores, as `GridSearchCV` takes it."""
        if self.alpha_per_target:
            raise ValueError("alpha_per_target needs leave-one-out: leave cv at None.")
        scorer: Any = check_scoring(Ridge(), self.scoring)

        def scores(train: np.ndarray, test: np.ndarray) -> Any:
            train, test = np.arange(len(y))[train], np.arange(len(y))[test]  # either may be a mask
            kept = None if weights is None else weights[train]
            held = {name: _rows(value, test, len(y)) for name, value in for_scorer.items()}
            path = linalg.ridge_path(
                X[train], y[train], alphas, intercept=self.fit_intercept, weights=kept
            )
            X_test, y_test = X[test], y[test]
            if self.scoring is not None:
                models = (Ridge()._adopt(model, X.dtype) for model in path)
                return [_score(scorer, model, X_test, y_test, held) for model in models]
            # One call scores every alpha: a scorer's own checks take longer than the fit.
            truth = np.tile(y_test.reshape(len(test), -1), len(alphas))
            guess = np.moveaxis(path.predict(X_test), 0, 1).reshape(truth.shape)
            each: Any = r2_score(truth, guess, multioutput="raw_values", **held)
            each = np.broadcast_to(each, truth.shape[1])  # of one row, it is a single NaN
            return each.reshape(len(alphas), -1).mean(1)

        splitter: Any = check_cv(self.cv)
        return np.mean([scores(*split) for split in splitter.split(X, y, **for_splitter)], 0)


class GradientDescentRegressor(_LinearRegressor):
    """Descends to the model that `Ridge` solves for. It scales the columns inside.

    Args:
        alpha, fit_intercept: As for `Ridge`.
        max_iter: The most steps, each on all the rows: by default 100,000.
        tol: The relative distance to the minimum that counts as converged.
        optimizer: An optax transformation, or a function that makes one. None is plain descent.
        learning_rate: On the scaled columns. For plain descent, None follows the curvature.

    Attributes:
        n_iter_: The steps taken.
        status_: The verdict. A run that has not converged warns, and one that diverged raises.
    """

    def __init__(
        self,
        alpha: float = 1.0,
        *,
        fit_intercept: bool = True,
        max_iter: int | None = None,
        tol: float = 1e-4,
        optimizer: Any = None,
        learning_rate: Any = None,
    ) -> None:
        self.alpha = alpha
        self.fit_intercept = fit_intercept
        self.max_iter = max_iter
        self.tol = tol
        self.optimizer = optimizer
        self.learning_rate = learning_rate

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Self:
        X, y, weights = self._validated(X, y, sample_weight)
        with placed(Regression.of(X, y, weights, intercept=self.fit_intercept), None) as rows:
            root = compress(recentred(rows), scored=True)
            columns, values = (part / root.centre.weight**0.5 for part in root.as_rows())
            powers = squares(np.hstack([columns, values]))
            stop_unless_finite(powers)

        # With these, the Hessian has a unit diagonal. The penalty is rescaled to mean the same.
        (m, d), lam = columns.shape, penalty(self.alpha, 1).item() / root.centre.weight
        powers[:d] += lam
        scale = np.where(powers > 0, np.sqrt(powers), 1)

        # Zeros pad the data to one of a few shapes, so that a new size rarely compiles again.
        height, width = _padded(m - 1) + 1, _padded(d)
        design, target, penalties = np.zeros((height, width)), np.zeros(height), np.ones(width)
        design[:m, :d], target[:m] = columns / scale[:d], values[:, 0] / scale[d]
        penalties[:d] = lam / scale[:d] ** 2
        coef = self._descend(design, target, penalties)[:d] * scale[d] / scale[:d]
        return self._adopt(Linear(coef, root.centre.intercept(coef[:, None])[0]), X.dtype)

    def _descend(self, *data: np.ndarray) -> np.ndarray:
        optimizer = optax.sgd if self.optimizer is None else self.optimizer
        rate = "auto" if self.learning_rate is None and is_sgd(optimizer) else self.learning_rate
        options: Any = {"optimizer": optimizer, "tol": self.tol, "max_steps": self.max_iter}
        with jax.enable_x64(True):
            start = np.zeros(len(data[-1]))
            try:
                fit = minimize(_cost, start, *data, learning_rate=rate, history=False, **options)
            except ConvergenceError as error:
                fit = error.result
                if fit.status not in (Status.MAX_STEPS, Status.STALLED):
                    raise
                message = str(error).replace("max_steps", "max_iter")
                warnings.warn(message, ConvergenceWarning, stacklevel=3)
            self.n_iter_, self.status_ = fit.steps, fit.status
            return np.asarray(fit.params)


def _rows(value: Any, rows: np.ndarray, count: int) -> Any:
    return np.asarray(value)[rows] if np.shape(value)[:1] == (count,) else value


def _score(scorer: Any, model: Ridge, X: Any, y: Any, held: dict[str, Any]) -> float:
    try:
        return scorer(model, X, y, **held)
    except TypeError as error:  # a scorer does not say in public whether it takes weights
        if "sample_weight" not in str(error) or "sample_weight" not in held:
            raise
    warnings.warn(f"The scoring {scorer} takes no sample_weight, so it ignores them.", stacklevel=2)
    return scorer(model, X, y)


def _cost(coef: jax.Array, X: jax.Array, y: jax.Array, penalties: jax.Array) -> jax.Array:
    return (jnp.sum((X @ coef - y) ** 2) + penalties @ coef**2) / 2


def _variance(y: np.ndarray, weights: Any) -> Any:
    return np.average((y - np.average(y, 0, weights)) ** 2, 0, weights)


def _padded(size: int) -> int:
    """At least 32, and above that at most a quarter more than `size`."""
    step = 2 ** max(0, size.bit_length() - 3)
    return max(32, math.ceil(size / step) * step)


def _quiet_ridge_cv(*args: Any, **options: Any) -> Any:
    """scikit-learn's own does not warn of the edge, and its default grid has three values."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The best λ")
        return linalg.ridge_cv(*args, **options)
