//! Runs the chosen cases in turn, so that a slow period of the machine affects all links alike.

use std::time::Instant;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use crate::link::MeasuredLink;
use crate::measure::{Sample, Test};
use crate::options::Options;
use crate::process::interrupted;
use crate::report::{self, Report, Setting, figure};

/// A link that could be made, and the tests for it.
pub struct Plan<Recipe> {
    name: &'static str,
    recipe: Recipe,
    tests: Vec<Test>,
}

impl<Recipe> Plan<Recipe> {
    pub fn new(name: &'static str, recipe: Recipe, tests: &[Test]) -> Self {
        Self { name, recipe, tests: tests.to_vec() }
    }
}

/// Keeps the cases that the options ask for.
pub fn choose<R>(mut plans: Vec<Plan<R>>, options: &Options) -> Result<Vec<Plan<R>>> {
    let names: Vec<_> = plans.iter().map(|plan| plan.name).collect();
    for link in &options.links {
        ensure!(names.contains(&link.as_str()), "no link {link}; there are {}", names.join(", "));
    }
    plans.retain_mut(|plan| {
        plan.tests.retain(|test| options.tests.is_empty() || options.tests.contains(test));
        let is_chosen = options.links.is_empty() || options.links.iter().any(|l| l == plan.name);
        is_chosen && !plan.tests.is_empty()
    });
    ensure!(!plans.is_empty(), "none of those links has any of those tests; see --list");
    Ok(plans)
}

pub fn list<R>(plans: &[Plan<R>]) -> Result<()> {
    for plan in plans {
        let tests: Vec<_> = plan.tests.iter().map(Test::to_string).collect();
        println!("{:24}{}", plan.name, tests.join(","));
    }
    Ok(())
}

/// Makes each link with `make`, measures, and publishes the report. What fails is reported and
/// left out from then on, and makes the result an error.
pub fn run<R>(
    setting: &Setting,
    options: &Options,
    plans: &[Plan<R>],
    make: impl Fn(u8, &R) -> Result<MeasuredLink>,
) -> Result<()> {
    let mut report = Report::new(setting, &options.output.directory)?;
    if let Some(algorithm) = &options.congestion {
        report.machine.congestion_control.clone_from(algorithm);
    }
    let mut links = Vec::new();
    for (number, plan) in (0..).zip(plans) {
        eprintln!("{}: setting up {}", setting.mode, plan.name);
        match make(number, &plan.recipe).and_then(|link| link.wait_until_usable().map(|()| link)) {
            Ok(link) => links.push((plan, link)),
            Err(error) if interrupted() => return Err(error),
            Err(error) => report.fail(plan.name, &error),
        }
    }
    let cases_of = |&test: &Test| {
        let links = links.iter().filter(|(plan, _)| plan.tests.contains(&test));
        links.map(|(plan, link)| Case { test, name: plan.name, link }).collect()
    };
    measure(Test::value_variants().iter().map(cases_of).collect(), options, &mut report)?;
    drop(links);
    report::publish(report)
}

#[derive(Clone, Copy)]
struct Case<'a> {
    test: Test,
    name: &'static str,
    link: &'a MeasuredLink,
}

/// `groups` holds the cases of each test.
fn measure(mut groups: Vec<Vec<Case>>, options: &Options, report: &mut Report) -> Result<()> {
    let start = Instant::now();
    for round in 1..=options.rounds {
        for cases in &mut groups {
            for case @ Case { test, name, link } in std::mem::take(cases) {
                let title = format!("{test} on {name}");
                match test.measure(link, options.seconds, options.congestion.as_deref()) {
                    Ok(samples) => {
                        let seconds = start.elapsed().as_secs();
                        let rounds = options.rounds;
                        eprint!("{seconds:4} s  round {round}/{rounds}  {title:32}");
                        for Sample { metric, unit, value } in samples {
                            eprint!("  {} {unit}", figure(value));
                            report.add(metric, unit, name, value);
                        }
                        eprintln!();
                        cases.push(case);
                    }
                    Err(error) if interrupted() => return Err(error),
                    Err(error) => report.fail(&title, &error),
                }
            }
            // No link always goes first.
            let shift = cases.len().min(1);
            cases.rotate_left(shift);
        }
    }
    Ok(())
}
