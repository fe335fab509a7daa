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
        if self.median().is_nan() {
            println!("{label:<52}  skipped");
            return f64::NAN;
        }
        let [median, low, high] = [0.5, 0.0, 1.0].map(|share| figure(self.quantile(share)));
        println!("{label:<52}{median:>9} {unit:<6} ({low} to {high})");
        self.median()
    }
}

/// Figures by their label and unit, in the order in which they were first measured.
#[derive(Default)]
pub struct Rounds(Vec<(String, &'static str, Vec<f64>)>);

impl Rounds {
    pub fn add(&mut self, label: &str, unit: &'static str, value: f64) {
        match self
            .0
            .iter_mut()
            .find(|row| row.0 == label && row.1 == unit)
        {
            Some((.., values)) => values.push(value),
            None => self.0.push((label.into(), unit, vec![value])),
        }
    }

    pub fn median(&self, label: &str, unit: &str) -> f64 {
        let row = self.0.iter().find(|row| row.0 == label && row.1 == unit);
        Series::from_iter(row.expect("a measured figure").2.clone()).median()
    }

    pub fn ratio(&self, label: &str, to: &str, unit: &str) -> f64 {
        self.median(label, unit) / self.median(to, unit)
    }

    pub fn show(&self) {
        for (label, unit, values) in &self.0 {
            Series::from_iter(values.clone()).show(label, unit);
        }
    }

    pub fn bars(&self, unit: &str) -> Vec<(&str, f64)> {
        let rows = self.0.iter().filter(|row| row.1 == unit);
        rows.map(|(label, ..)| (&**label, self.median(label, unit)))
            .collect()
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

const MISSED: &str = "MISSED";

#[derive(Default)]
pub struct Report {
    /// Each goal's verdict, and its figures.
    lines: Vec<(&'static str, String)>,
    pub chart: super::chart::Chart,
}

impl Report {
    pub fn at_least(&mut self, what: &str, value: f64, goal: f64) {
        self.add(
            what,
            value,
            value >= goal,
            format!("at least {}", figure(goal)),
        );
    }

    pub fn at_most(&mut self, what: &str, value: f64, goal: f64) {
        self.add(
            what,
            value,
            value <= goal,
            format!("at most {}", figure(goal)),
        );
    }

    fn add(&mut self, what: &str, value: f64, is_met: bool, goal: String) {
        self.lines.push(if value.is_nan() {
            ("skipped", what.into())
        } else {
            let line = format!("{what}: {} (goal: {goal})", figure(value));
            (if is_met { "met" } else { MISSED }, line)
        });
    }

    /// Prints the goals, and returns whether none was missed.
    pub fn finish(self) -> bool {
        println!("\n## goals");
        for (verdict, line) in &self.lines {
            println!("{verdict:<8}{line}");
        }
        self.lines.iter().all(|(verdict, _)| *verdict != MISSED)
    }
}
