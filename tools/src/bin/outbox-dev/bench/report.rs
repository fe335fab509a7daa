//! Medians, spreads and goals.

/// One figure, measured once in each round.
#[derive(Clone, Default)]
pub struct Series(Vec<f64>);

impl FromIterator<f64> for Series {
    fn from_iter<T: IntoIterator<Item = f64>>(values: T) -> Self {
        let mut values = Vec::from_iter(values);
        values.sort_by(f64::total_cmp);
        Self(values)
    }
}

impl Series {
    pub fn quantile(&self, share: f64) -> f64 {
        self.0
            .get((self.0.len().saturating_sub(1) as f64 * share).round() as usize)
            .copied()
            .unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    /// Prints the median and the range, and returns the median.
    pub fn show(&self, label: &str, unit: &str) -> f64 {
        let [median, low, high] = [0.5, 0.0, 1.0].map(|share| figure(self.quantile(share)));
        println!("{label:<52}{median:>9} {unit:<6} ({low} to {high})");
        self.median()
    }
}

pub fn figure(value: f64) -> String {
    format!(
        "{value:.*}",
        if value >= 100.0 {
            0
        } else if value >= 10.0 {
            1
        } else {
            2
        }
    )
}

#[derive(Default)]
pub struct Report {
    lines: Vec<(bool, String)>,
    pub chart: super::chart::Chart,
}

impl Report {
    pub fn at_least(&mut self, what: &str, value: f64, goal: f64) {
        self.lines.push((
            value >= goal,
            format!(
                "{what}: {} (goal: at least {})",
                figure(value),
                figure(goal)
            ),
        ));
    }

    pub fn at_most(&mut self, what: &str, value: f64, goal: f64) {
        self.lines.push((
            value <= goal,
            format!("{what}: {} (goal: at most {})", figure(value), figure(goal)),
        ));
    }

    /// Prints the goals, and returns whether all were met.
    pub fn finish(self) -> bool {
        println!("\n## goals");
        self.lines
            .iter()
            .for_each(|(met, line)| println!("{}  {line}", if *met { "met   " } else { "MISSED" }));
        self.lines.iter().all(|(met, _)| *met)
    }
}
