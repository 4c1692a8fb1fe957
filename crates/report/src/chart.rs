//! Computes the SVG geometry of one metric's line chart.

use serde::Serialize;

use crate::number_format::format_number;
use crate::run::DataPoint;

// The edges of the plot area within the view box in `page/page.html`.
const PLOT_LEFT: f64 = 52.0;
const PLOT_RIGHT: f64 = 384.0;
const PLOT_TOP: f64 = 10.0;
const PLOT_BOTTOM: f64 = 186.0;
/// A longer series is downsampled to bucket means, with a min-max band that preserves spikes.
const MAX_POINT_COUNT: usize = 160;
/// A line with at most this number of points has a marker on each.
const MAX_MARKER_COUNT: usize = 12;
const MAX_TICK_COUNT: usize = 12;

/// The non-empty series of one metric in one run.
pub struct RunSeries<'a> {
    pub run_index: usize,
    pub points: &'a [DataPoint],
}

#[derive(Serialize)]
pub struct Chart {
    x_ticks: Vec<Tick>,
    y_ticks: Vec<Tick>,
    lines: Vec<Line>,
}

#[derive(Serialize)]
struct Tick {
    coordinate: String,
    label: String,
}

#[derive(Serialize)]
struct Line {
    run_index: usize,
    /// The `points` attribute of the polyline.
    points: String,
    /// The `points` attribute of the min-max polygon, if the series is downsampled.
    band: Option<String>,
    has_markers: bool,
    /// The step range and the value of each point, which the tooltip displays.
    tooltip_values: String,
    last_value: String,
}

#[derive(Clone, Copy)]
struct Interval {
    min: f64,
    max: f64,
}

impl Interval {
    fn from_values(values: impl Iterator<Item = f64>) -> Self {
        // Clamping keeps `max - min` finite.
        let values = values.map(|value| value.clamp(-1e300, 1e300));
        let empty = Self { min: f64::MAX, max: f64::MIN };
        values.fold(empty, |interval, value| Self { min: interval.min.min(value), max: interval.max.max(value) })
    }
}

/// A linear map from data values to view box coordinates.
struct Axis {
    domain: Interval,
    /// The distance between ticks: 1, 2 or 5 times a power of ten.
    tick_spacing: f64,
    start_coordinate: f64,
    end_coordinate: f64,
}

impl Axis {
    fn new(Interval { min, max }: Interval, min_tick_spacing: f64, start_coordinate: f64, end_coordinate: f64) -> Self {
        // A smaller range is rounding error, and its tick labels would be equal.
        let is_constant = max - min <= 1e-6 * max.abs().max(min.abs()) + 1e-300;
        let margin = match is_constant {
            false => 0.0,
            true if min == 0.0 => 1.0,
            true => min.abs() / 2.0,
        };
        let domain = Interval { min: if min == 0.0 { min } else { min - margin }, max: max + margin };
        let target_spacing = (domain.max - domain.min) / 5.0;
        let decade = 10f64.powf(target_spacing.log10().floor());
        let candidates = [1.0, 2.0, 5.0].map(|digit| digit * decade);
        let spacing =
            candidates.into_iter().find(|spacing| *spacing >= target_spacing * 0.999).unwrap_or(10.0 * decade);
        Self { domain, tick_spacing: spacing.max(min_tick_spacing), start_coordinate, end_coordinate }
    }

    /// Extends both ends of the domain to multiples of the tick spacing.
    fn extend_to_ticks(self) -> Self {
        let min = (self.domain.min / self.tick_spacing + 1e-9).floor() * self.tick_spacing;
        let max = (self.domain.max / self.tick_spacing - 1e-9).ceil() * self.tick_spacing;
        Self { domain: Interval { min, max }, ..self }
    }

    fn format_coordinate(&self, value: f64) -> String {
        let fraction = (value - self.domain.min) / (self.domain.max - self.domain.min);
        format!("{:.1}", self.start_coordinate + fraction * (self.end_coordinate - self.start_coordinate))
    }

    fn generate_ticks(&self) -> Vec<Tick> {
        let first_multiple = (self.domain.min / self.tick_spacing - 1e-6).ceil() as i64;
        let last_multiple = (self.domain.max / self.tick_spacing + 1e-6).floor() as i64;
        (first_multiple..=last_multiple)
            .take(MAX_TICK_COUNT)
            .map(|multiple| multiple as f64 * self.tick_spacing)
            .map(|value| Tick { coordinate: self.format_coordinate(value), label: format_number(value, 7) })
            .collect()
    }
}

impl Chart {
    /// Creates a chart with one line per element of `all_series`.
    pub fn new(all_series: &[RunSeries]) -> Self {
        let all_points = all_series.iter().flat_map(|series| series.points);
        let value_range = Interval::from_values(all_points.clone().map(|point| point.value));
        let step_range = Interval { min: 0.0, ..Interval::from_values(all_points.map(|point| point.step as f64)) };
        let x_axis = Axis::new(step_range, 1.0, PLOT_LEFT, PLOT_RIGHT);
        let y_axis = Axis::new(value_range, 0.0, PLOT_BOTTOM, PLOT_TOP).extend_to_ticks();

        // All runs use the same bucket size; otherwise a longer run would appear less noisy.
        let is_downsampled = all_series.iter().any(|series| series.points.len() > MAX_POINT_COUNT);
        let steps_per_bucket =
            if is_downsampled { (x_axis.domain.max as u64).div_ceil(MAX_POINT_COUNT as u64 - 1) } else { 1 };
        Self {
            x_ticks: x_axis.generate_ticks(),
            y_ticks: y_axis.generate_ticks(),
            lines: all_series.iter().map(|series| Line::new(series, steps_per_bucket, &x_axis, &y_axis)).collect(),
        }
    }
}

impl Line {
    fn new(&RunSeries { run_index, points }: &RunSeries, steps_per_bucket: u64, x_axis: &Axis, y_axis: &Axis) -> Self {
        let mut mean_points = Vec::new();
        let mut min_points = Vec::new();
        let mut max_points = Vec::new();
        let mut tooltip_values = Vec::new();
        let get_bucket_index = |point: &DataPoint| point.step.div_ceil(steps_per_bucket);
        for bucket in points.chunk_by(|left, right| get_bucket_index(left) == get_bucket_index(right)) {
            let first_step = bucket[0].step;
            let last_step = bucket[bucket.len() - 1].step;
            let x = x_axis.format_coordinate((first_step as f64 + last_step as f64) / 2.0);
            let format_point = |value| format!("{x},{}", y_axis.format_coordinate(value));
            let mean: f64 = bucket.iter().map(|point| point.value / bucket.len() as f64).sum();
            let value_range = Interval::from_values(bucket.iter().map(|point| point.value));
            mean_points.push(format_point(mean));
            min_points.push(format_point(value_range.min));
            max_points.push(format_point(value_range.max));
            let steps =
                if first_step == last_step { first_step.to_string() } else { format!("{first_step}–{last_step}") };
            tooltip_values.push(format!("{steps},{}", format_number(mean, 4)));
        }
        let band_points = Vec::from_iter(max_points.into_iter().chain(min_points.into_iter().rev()));
        Self {
            run_index,
            points: mean_points.join(" "),
            band: (mean_points.len() < points.len()).then(|| band_points.join(" ")),
            has_markers: mean_points.len() <= MAX_MARKER_COUNT,
            tooltip_values: tooltip_values.join(" "),
            last_value: format_number(points[points.len() - 1].value, 3),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn create_chart(values: impl IntoIterator<Item = f64>) -> Chart {
        let points = Vec::from_iter((0..).zip(values).map(|(step, value)| DataPoint { step, value }));
        Chart::new(&[RunSeries { run_index: 0, points: &points }])
    }

    #[test]
    fn points_are_inside_plot_area_and_tick_labels_are_distinct() {
        let cases: [&[f64]; _] = [
            &[0.0],
            &[-3.0],
            &[0.1, 0.3],
            &[4e-5, 4e-5],
            &[-1e-9, 3e-9],
            &[1e6, 1e6 + 1e-3],
            &[-1e30, 1.0],
            &[0.9991, 1.0],
        ];
        for values in cases {
            let chart = create_chart(values.iter().copied());
            for (x, y) in chart.lines[0].points.split(' ').map(|point| point.split_once(',').unwrap()) {
                assert!((PLOT_LEFT..=PLOT_RIGHT).contains(&x.parse().unwrap()), "x = {x}");
                assert!((PLOT_TOP..=PLOT_BOTTOM).contains(&y.parse().unwrap()), "y = {y}");
            }
            let labels = Vec::from_iter(chart.y_ticks.iter().map(|tick| &tick.label));
            assert!(labels.len() >= 2, "{labels:?}");
            assert!(labels.array_windows().all(|[left, right]| left != right), "{labels:?}");
            assert!(labels.iter().all(|label| label.len() <= 7), "{labels:?}");
        }
    }

    #[test]
    fn downsampling_preserves_spike_in_band() {
        let chart = create_chart((0..10_000).map(|step| f64::from(step == 4321)));
        assert!(chart.lines[0].band.as_ref().unwrap().contains(&format!(",{PLOT_TOP:.1}")));
        assert!(chart.lines[0].points.split(' ').count() <= MAX_POINT_COUNT);
    }
}
