//! Markdown tables with a verdict on each target. A row is printed as soon as it is known.

use std::iter::once;

use crate::bench::{Medians, Race};

/// A figure, and how it is printed.
#[derive(Clone, Copy)]
pub struct Column<'a> {
    pub figure: &'a dyn Fn(Medians) -> f64,
    pub digits: usize,
}

pub const RATIO: Column<'_> = Column { figure: &|it| it.ratio, digits: 3 };
pub const FIRST_MS: Column<'_> = Column { figure: &|it| it.first_ms, digits: 1 };

/// Prints the title and the header.
pub fn begin(title: &str, contenders: &[&str], others: &[&str]) {
    println!("\n{title}\n");
    row("", contenders.iter().chain(others).map(|name| name.to_string()));
    println!("{}|", "|---".repeat(1 + contenders.len() + others.len()));
}

pub fn row(name: &str, cells: impl IntoIterator<Item = String>) {
    println!("| {} |", once(name.into()).chain(cells).collect::<Vec<String>>().join(" | "));
}

/// A cell for each contender: its figures, or why it has none.
pub fn cells(race: &Race, names: &[&str], columns: &[Column<'_>]) -> Vec<String> {
    let figures = |it| {
        let text = |column: &Column<'_>| number(Some((column.figure)(it)), column.digits);
        columns.iter().map(text).collect::<Vec<_>>().join(" / ")
    };
    let outcomes = names.iter().filter_map(|name| race.outcome(name));
    outcomes.map(|outcome| outcome.map_or_else(|stop| stop.to_string(), figures)).collect()
}

/// As `cells`, with the geometric means over the races.
pub fn means(races: &[Race], names: &[&str], columns: &[Column<'_>]) -> Vec<String> {
    let cell = |name: &&str| {
        let text = |column: &Column<'_>| number(mean(races, name, *column), column.digits);
        columns.iter().map(text).collect::<Vec<_>>().join(" / ")
    };
    names.iter().map(cell).collect()
}

/// The geometric mean, if the contender ended every race.
pub fn mean(races: &[Race], name: &str, column: Column<'_>) -> Option<f64> {
    geometric_mean(races.iter().map(|race| race.get(name).map(column.figure)))
}

/// `None` if a figure is missing.
pub fn geometric_mean(figures: impl ExactSizeIterator<Item = Option<f64>>) -> Option<f64> {
    let count = figures.len() as f64;
    figures.map(|figure| figure.map(f64::ln)).sum::<Option<f64>>().map(|sum| (sum / count).exp())
}

pub fn number(figure: Option<f64>, digits: usize) -> String {
    figure.map_or("-".into(), |figure| format!("{figure:.digits$}"))
}

/// Counts the verdicts that it gives.
#[derive(Default)]
pub struct Judge {
    pub held: u32,
    pub failed: u32,
    pub open: u32,
}

impl Judge {
    pub fn verdict(&mut self, holds: Option<bool>) -> String {
        let (count, word) = match holds {
            Some(true) => (&mut self.held, "holds"),
            Some(false) => (&mut self.failed, "FAILS"),
            None => (&mut self.open, "-"),
        };
        *count += 1;
        word.into()
    }

    /// Without a figure of ours the target fails. Without a bound there is no verdict.
    pub fn at_most(&mut self, ours: Option<f64>, bound: Option<f64>) -> String {
        self.verdict(ours.map_or(Some(false), |ours| bound.map(|bound| ours <= bound)))
    }
}
