"""The Kalman filter and the Rauch-Tung-Striebel smoother, one step at a time."""

import functools
import operator
from typing import NamedTuple

import numpy as np

from sweep.jet import Jet, stack, total
from sweep.oracle.gaussians import LOG_TWO_PI, LinearGaussian, MomentGaussian
from sweep.oracle.matrices import Matrix, outer


class Filtered(NamedTuple):
    states: MomentGaussian
    log_likelihood: Jet


class Smoothed(NamedTuple):
    states: MomentGaussian
    log_likelihood: Jet
    cross_covariance: Jet


class StateSpaceModel:
    def __init__(self, initial, transition, observation, time_varying=False):
        self.initial, self.transition, self.observation = initial, transition, observation
        self.time_varying, self.dim = time_varying, transition.noise.dim

    def at(self, model, t):
        """The transition or the observation of time t."""
        if not self.time_varying:
            return model

        def pick(x, event_ndim):
            return x.map(lambda x: x.take(min(t, x.shape[-1 - event_ndim] - 1), -1 - event_ndim))

        noise = Matrix(pick(model.noise.dense, 2))
        return LinearGaussian(pick(model.matrix, 2), noise, pick(model.b, 1))

    def log_likelihood(self, y, mask=None, parallel=False):
        if self.initial is None:
            return self._start(y, mask)[2]
        return self._forward(self.initial.to_moment(), y, mask)[1]

    def filter(self, y, mask=None, parallel=False):
        """With a diffuse start it gives only the last state, since early ones may not exist."""
        if self.initial is None:
            start, states, value = self._start(y, mask)
            return Filtered(states[-1].marginal(start), value)
        states, value = self._forward(self.initial.to_moment(), y, mask)
        return Filtered(over_time(states), value)

    def smooth(self, y, mask=None, parallel=False):
        if self.initial is None:
            return self._smooth_diffuse(y, mask)
        states, value = self._forward(self.initial.to_moment(), y, mask)
        crosses = []
        for t in reversed(range(len(states) - 1)):
            back = self.at(self.transition, t).invert(states[t])
            states[t] = back.marginal(states[t + 1])
            crosses.insert(0, back.matrix @ states[t + 1].covariance.dense)
        return _smoothed(states, value, crosses)

    def forecast(self, state, steps):
        states = [state]
        for _ in range(steps):
            states.append(self.transition.marginal(states[-1]))
        return over_time(states[1:]), over_time(list(map(self.observation.marginal, states[1:])))

    def prior_moments(self, steps):
        """The laws of the states and observations that `sample` draws."""
        states = [self.initial.to_moment()]
        for t in range(steps - 1):
            states.append(self.at(self.transition, t).marginal(states[-1]))
        seen = [self.at(self.observation, t).marginal(state) for t, state in enumerate(states)]
        return over_time(states), over_time(seen)

    def _forward(self, state, y, mask):
        states, evidences = [], []
        for t in range(y.shape[-2]):
            state = self.at(self.transition, t - 1).marginal(state) if t else state
            state, evidence = self.at(self.observation, t).update(state, *_row(y, mask, t))
            states.append(state)
            evidences.append(evidence)
        return states, total(*evidences)

    def _start(self, y, mask):
        """p(x[0] | y) and log p(y) under a flat prior.

        Given x[0], each state's mean is linear in it, and so is the prediction of each y[t].
        """
        d = self.dim
        state = LinearGaussian(Jet(np.eye(d)), Matrix(Jet(np.zeros((d, d)))))
        states, predictions = [], []
        for t in range(y.shape[-2]):
            state = state.then(self.at(self.transition, t - 1)) if t else state
            sensor, row, missing = self.at(self.observation, t).masked(*_row(y, mask, t))
            predictions.append((state.then(sensor), row, missing))
            back = sensor.invert(MomentGaussian(state.b, state.noise))
            matrix = state.matrix - back.matrix @ sensor.matrix @ state.matrix
            state = LinearGaussian(matrix, back.noise, back(row).m)
            states.append(state)
        functions = [model.likelihood(row) for model, row, _ in predictions]
        start = functools.reduce(operator.mul, functions).to_moment()
        # As in `update`, the evidence is taken at the mode.
        fits = [model(start.m).log_prob(row) for model, row, _ in predictions]
        missing = sum(count for _, _, count in predictions)
        volume = start.entropy() + (missing * LOG_TWO_PI - d) / 2
        return start, states, total(*fits, volume)

    def _smooth_diffuse(self, y, mask):
        start, states, value = self._start(y, mask)
        crosses = []
        for t in reversed(range(len(states) - 1)):
            step, now, later = self.at(self.transition, t), states[t], states[t + 1]
            back = step.invert(MomentGaussian(now.b, now.noise))
            through = later.then(back)
            matrix = through.matrix + now.matrix - back.matrix @ step.matrix @ now.matrix
            states[t] = LinearGaussian(matrix, through.noise, through.b)
            shared = matrix @ start.covariance.dense @ later.matrix.mT
            crosses.insert(0, back.matrix @ later.noise.dense + shared)
        return _smoothed([state.marginal(start) for state in states], value, crosses)


def over_time(gaussians):
    covariance = Matrix(stack([each.covariance.dense for each in gaussians], -3))
    return MomentGaussian(stack([each.m for each in gaussians], -2), covariance)


def _row(y, mask, t):
    return y[..., t, :], None if mask is None else mask[..., t, :]


def _smoothed(states, log_likelihood, crosses):
    states = over_time(states)
    spread = states.covariance.spread
    cross = stack(crosses, -3).against(outer(spread[..., :-1, :], spread[..., 1:, :]))
    return Smoothed(states, log_likelihood, cross)
