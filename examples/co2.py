"""Mauna Loa CO2 as a trend and two seasonal harmonics: its gaps filled, and five years forecast.

Data: weekly concentrations, 1958-2001 (Keeling and Whorf), as shipped by statsmodels.
"""

import matplotlib.pyplot as plt
import numpy as np
from statsmodels.datasets import co2

import gaussjax as gj
from gaussjax import plot

WEEKS_PER_YEAR, HORIZON = 365.25 / 7, 260

series = co2.load_pandas().data
years = 1958.24 + np.arange(len(series)) / WEEKS_PER_YEAR
past, future = series[:-HORIZON], series[-HORIZON:]

# The state is a level, its slope, and a rotating pair for each harmonic.
transition = np.eye(6)
transition[0, 1] = 1
for harmonic in (1, 2):
    angle, pair = 2 * np.pi * harmonic / WEEKS_PER_YEAR, slice(2 * harmonic, 2 * harmonic + 2)
    transition[pair, pair] = [[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]]
signal = np.array([[1, 0, 1, 0, 1, 0]])
model = gj.StateSpaceModel(
    None,
    gj.LinearGaussian(transition, gj.Diagonal.from_stddev([0.1, 3e-4, 0.005, 0.005, 0.005, 0.005])),
    gj.LinearGaussian(signal, 0.3**2),
)

states = model.smooth(past, mask=past.notna()).states
_, forecast = model.forecast(states[-1], HORIZON)
errors = future.to_numpy() - forecast.mean
covered = np.mean(np.abs(errors) < 2 * forecast.stddev)
print(f"{past.isna().to_numpy().sum()} missing weeks filled")
print(f"forecast error {np.sqrt(np.mean(errors**2)):.2f} ppm; {covered:.0%} within two sigma")

figure, (early, late) = plt.subplots(1, 2, figsize=(10, 4), layout="constrained")
plot.band(states[280:360].affine(signal), years[280:360], ax=early)
early.plot(years[280:360], series[280:360], "k.", markersize=3)
early.set(title="Smoothed across a gap", xlabel="year", ylabel="CO$_2$, ppm")
early.locator_params("x", nbins=4)
plot.band(forecast, years[-HORIZON:], ax=late)
late.plot(years[-2 * HORIZON :], series[-2 * HORIZON :], "k.", markersize=2)
late.set(title="Forecast, and what followed", xlabel="year")
figure.savefig("co2.png")

assert covered > 0.8
