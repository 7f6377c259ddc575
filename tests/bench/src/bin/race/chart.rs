//! Draws each row's ratios as bars.

use std::error::Error;
use std::path::Path;

use plotters::prelude::*;

/// A row's name, with the cost over ours of the best other loop, and of tokio without and
/// with its codec.
pub struct Bars {
    pub row: &'static str,
    pub best: f64,
    pub by_hand: f64,
    pub tokio: f64,
}

pub fn draw(path: &Path, rows: &[Bars]) -> Result<(), Box<dyn Error>> {
    const FONT: (&str, u32) = ("sans-serif", 15);
    let series = [
        ("millpond", RGBColor(0, 114, 178), (|_| 1.0) as fn(&Bars) -> f64),
        ("best hand-written loop", RGBColor(150, 150, 150), |bars| bars.best),
        ("tokio, framing by hand", RGBColor(240, 210, 120), |bars| bars.by_hand),
        ("tokio + codec", RGBColor(230, 159, 0), |bars| bars.tokio),
    ];
    let area = SVGBackend::new(path, (960, 320)).into_drawing_area();
    area.fill(&WHITE)?;
    let tallest =
        rows.iter().map(|bars| bars.tokio.max(bars.by_hand).max(bars.best)).fold(1.0, f64::max);
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "Server CPU for each frame, as a multiple of millpond's (lower is better)",
            ("sans-serif", 19),
        )
        .margin(12)
        .x_label_area_size(28)
        .y_label_area_size(36)
        .build_cartesian_2d(-0.5..rows.len() as f64 - 0.5, 0.0..tallest * 1.1)?;
    let name = |x: &f64| rows.get(x.round() as usize).map_or("", |bars| bars.row).to_string();
    chart
        .configure_mesh()
        .disable_mesh()
        .x_labels(rows.len())
        .x_label_formatter(&name)
        .label_style(FONT)
        .draw()?;
    for (place, (label, colour, height)) in series.into_iter().enumerate() {
        let bars = rows
            .iter()
            .enumerate()
            .map(|(at, bars)| (at as f64 - 0.44 + place as f64 * 0.22, height(bars)));
        let key = move |(x, y)| Rectangle::new([(x, y - 5), (x + 10, y + 5)], colour.filled());
        let shapes =
            bars.clone().map(|(x, y)| Rectangle::new([(x, 0.0), (x + 0.21, y)], colour.filled()));
        chart.draw_series(shapes)?.label(label).legend(key);
        let figure = |(x, y)| {
            EmptyElement::at((x, y)) + Text::new(format!("{y:.2}"), (0, -12), ("sans-serif", 11))
        };
        chart.draw_series(bars.skip(if place == 0 { rows.len() } else { 0 }).map(figure))?;
    }
    chart
        .configure_series_labels()
        .position(SeriesLabelPosition::UpperLeft)
        .label_font(FONT)
        .draw()?;
    Ok(area.present()?)
}
