//! How `problems` and `warnings` appear in JSON, for `#[serde(flatten, with = "...")]`.
//!
//! Each list has whole lines, and a second list beside it has their causes and cures apart.

macro_rules! lines_and_details {
    ($lines:ident, $details:ident) => {
        pub mod $lines {
            use serde::{Deserialize, Deserializer, Serialize, Serializer};

            use crate::diagnosis::Diagnosis;

            #[derive(Serialize, Deserialize)]
            struct Lists {
                #[serde(default)]
                $lines: Vec<String>,
                $details: Option<Vec<Diagnosis>>,
            }

            pub fn serialize<S: Serializer>(all: &[Diagnosis], to: S) -> Result<S::Ok, S::Error> {
                let $lines = all.iter().map(ToString::to_string).collect();
                Lists { $lines, $details: Some(all.to_vec()) }.serialize(to)
            }

            /// Where the details are left out, each line is a cause.
            pub fn deserialize<'de, D>(from: D) -> Result<Vec<Diagnosis>, D::Error>
            where
                D: Deserializer<'de>,
            {
                let Lists { $lines, $details } = Lists::deserialize(from)?;
                Ok($details.unwrap_or_else(|| $lines.into_iter().map(Diagnosis::from).collect()))
            }
        }
    };
}

lines_and_details!(problems, problem_details);
lines_and_details!(warnings, warning_details);
