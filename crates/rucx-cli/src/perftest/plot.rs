//! Draws latency and bandwidth against size, on logarithmic axes.

use anyhow::Result;
use plotters::coord::Shift;
use plotters::prelude::*;

use super::report::Row;
use crate::units;

/// Okabe and Ito's colours, which stay apart for the colour-blind.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(230, 159, 0),
    RGBColor(86, 180, 233),
];
const FONT: &str = "sans-serif";

struct Panel {
    title: &'static str,
    value: fn(&Row) -> Option<f64>,
    label: fn(f64) -> String,
}

const PANELS: [Panel; 2] = [
    Panel { title: "Median latency", value: |row| Some(row.median_us? / 1e6), label: units::time },
    Panel {
        title: "Bandwidth",
        value: |row| (!row.test.is_ping_pong()).then_some(row.bytes_per_second),
        label: units::bandwidth,
    },
];

/// A line: its name, and its points as size and value.
type Series = (String, Vec<(f64, f64)>);

pub fn draw(rows: &[Row]) -> Result<String> {
    let panels = PANELS.iter().map(|panel| (panel, panel.series(rows)));
    let panels: Vec<_> = panels.filter(|(_, series)| !series.is_empty()).collect();
    anyhow::ensure!(!panels.is_empty(), "there is nothing to plot: every size is 0");
    let mut svg = String::new();
    {
        let canvas = SVGBackend::with_string(&mut svg, (600 * panels.len() as u32, 440)).into_drawing_area();
        canvas.fill(&WHITE)?;
        for (area, (panel, series)) in canvas.split_evenly((1, panels.len())).iter().zip(&panels) {
            panel.draw(area, series)?;
        }
        canvas.present()?;
    }
    Ok(svg)
}

impl Panel {
    fn series(&self, rows: &[Row]) -> Vec<Series> {
        let mut all: Vec<Series> = Vec::new();
        for row in rows.iter().filter(|row| row.size > 0) {
            let Some(value) = (self.value)(row).filter(|&value| value > 0.0) else { continue };
            let (name, point) = (format!("{}, {}", row.name, row.path), (row.size as f64, value));
            match all.iter_mut().find(|series| series.0 == name) {
                Some(series) => series.1.push(point),
                None => all.push((name, vec![point])),
            }
        }
        all
    }

    fn draw(&self, area: &DrawingArea<SVGBackend<'_>, Shift>, series: &[Series]) -> Result<()> {
        let points = || series.iter().flat_map(|(_, points)| points);
        // From a power of `base` to another.
        let around = |of: fn(&(f64, f64)) -> f64, base: f64| {
            let low = points().map(of).fold(f64::MAX, f64::min).log(base).floor();
            let high = points().map(of).fold(f64::MIN, f64::max).log(base).ceil().max(low + 1.0);
            (base.powf(low) * 0.999..base.powf(high) * 1.001).log_scale().base(base)
        };
        let mut chart = ChartBuilder::on(area)
            .caption(self.title, (FONT, 22))
            .margin(16)
            .margin_right(32)
            .x_label_area_size(44)
            .y_label_area_size(72)
            .build_cartesian_2d(around(|point| point.0, 2.0), around(|point| point.1, 10.0))?;
        chart
            .configure_mesh()
            .x_desc("message size")
            .x_label_formatter(&|size| units::size(size.round() as usize))
            .x_labels(8)
            .y_label_formatter(&|value| (self.label)(*value).replace(".00 ", " ").replace(".0 ", " "))
            .label_style((FONT, 15))
            .bold_line_style(BLACK.mix(0.15))
            .light_line_style(BLACK.mix(0.04))
            .draw()?;
        for ((name, points), &colour) in series.iter().zip(COLOURS.iter().cycle()) {
            chart
                .draw_series(LineSeries::new(points.clone(), colour.filled().stroke_width(2)).point_size(2))?
                .label(name)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], colour.stroke_width(2)));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperLeft)
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8));
        Ok(legend.draw()?)
    }
}
