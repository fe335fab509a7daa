//! The manual's bar chart, as SVG.

use super::report::figure;

const WIDTH: f64 = 340.0;

#[derive(Default)]
pub struct Chart {
    shapes: String,
    height: u32,
}

impl Chart {
    /// Adds bars on one scale. Ours are coloured: their labels name the product or a driver.
    pub fn panel(&mut self, title: &str, bars: &[(&str, f64)]) {
        self.height += 32;
        self.shapes += &format!(
            "<text x='12' y='{}' font-weight='bold'>{title}</text>\n",
            self.height
        );
        let longest = bars.iter().map(|(_, value)| *value).fold(0.0, f64::max);
        for (label, value) in bars.iter().filter(|(_, value)| !value.is_nan()) {
            self.height += 24;
            let (y, length, number) = (self.height, WIDTH * value / longest, figure(*value));
            let colour = if label.starts_with("outbox") || label.contains(" on ") {
                "#1f6feb"
            } else {
                "#9aa4af"
            };
            self.shapes += &format!(
                "<text x='300' y='{y}' text-anchor='end'>{label}</text>\
                 <rect x='310' y='{}' width='{length:.0}' height='17' fill='{colour}'/>\
                 <text x='{:.0}' y='{y}'>{number}</text>\n",
                y - 13,
                316.0 + length
            );
        }
    }

    pub fn svg(&self) -> String {
        format!(
            "<svg xmlns='http://www.w3.org/2000/svg' width='720' height='{}' \
             font-family='sans-serif' font-size='13'>\n\
             <rect width='100%' height='100%' fill='white'/>\n{}</svg>\n",
            self.height + 20,
            self.shapes
        )
    }
}
