//! A database URL, taken apart so that each parameter is either honoured or refused by name.
//!
//! No error quotes a value or a stray piece of the URL, since either may be part of the password.

use std::fmt::Display;

use percent_encoding::percent_decode_str;

use crate::error::Error;

pub(super) const NEEDS_TLS_FEATURE: &str =
    "needs the feature db-tls of millpond, or tls of millpond-db";

pub(super) struct Url<'u> {
    base: &'u str,
    parameters: Vec<Parameter<'u>>,
}

pub(super) struct Parameter<'u> {
    /// `name=value`, as it was written.
    text: &'u str,
    name: String,
    value: String,
    /// A password with an unescaped `&` would end in what looks like more parameters.
    follows_password: bool,
}

impl<'u> Url<'u> {
    pub fn parse(url: &'u str) -> Result<Self, Error> {
        let address = url.split_once("://").map_or(url, |(_, address)| address);
        if address.split(['/', '?']).skip(1).any(|rest| rest.contains('@')) || url.contains('#') {
            return Err(fault("needs each / ? # @ in its password or values percent-encoded"));
        }
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        if base.trim_end_matches('/').matches('/').count() > 3 {
            return Err(fault("has more than a database's name in its path"));
        }
        let mut parameters: Vec<Parameter> = Vec::new();
        for text in query.split('&').filter(|text| !text.is_empty()) {
            let (name, value) =
                text.split_once('=').ok_or_else(|| fault("has a parameter with no value"))?;
            let [name, value] =
                [name, value].map(|part| percent_decode_str(part).decode_utf8_lossy().into_owned());
            let follows_password = parameters.iter().any(|earlier| earlier.name.contains("pass"));
            let parameter = Parameter { text, name, value, follows_password };
            if parameters.iter().any(|earlier| earlier.name == parameter.name) {
                let unnamed = fault("has a parameter twice; write a password's & as %26");
                return Err(if follows_password {
                    unnamed
                } else {
                    parameter.refuse("is given twice")
                });
            }
            parameters.push(parameter);
        }
        Ok(Self { base, parameters })
    }

    /// All before the parameters.
    pub fn base(&self) -> &'u str {
        self.base
    }

    pub fn parameters(&self) -> &[Parameter<'u>] {
        &self.parameters
    }

    pub fn get(&self, name: &str) -> Option<&Parameter<'u>> {
        self.parameters.iter().find(|parameter| parameter.name == name)
    }

    /// Removes the parameter that has any of these names.
    pub fn take(&mut self, names: &[&str]) -> Result<Option<Parameter<'u>>, Error> {
        let mut found = self.parameters.extract_if(.., |found| names.contains(&&*found.name));
        let first = found.next();
        found.next().map_or(Ok(first), |second| Err(second.refuse("is given twice")))
    }

    /// The parameters that were not taken, as they were written.
    pub fn query(&self) -> String {
        Vec::from_iter(self.parameters.iter().map(Parameter::text)).join("&")
    }
}

impl<'u> Parameter<'u> {
    pub fn text(&self) -> &'u str {
        self.text
    }

    pub fn name(&self) -> &str {
        &self.name
    }

    pub fn value(&self) -> &str {
        &self.value
    }

    /// The value as a path, if that can be read.
    #[cfg(any(feature = "mysql", feature = "tls"))]
    pub fn file(&self) -> Result<std::path::PathBuf, Error> {
        match std::fs::read(&self.value) {
            Ok(_) => Ok(self.value.clone().into()),
            Err(error) => Err(self.refuse(format!("names a file that cannot be read: {error}"))),
        }
    }

    pub fn refuse(&self, reason: impl Display) -> Error {
        fault(format!("has {}, which {reason}", self.name))
    }

    pub fn refuse_as_unknown(&self) -> Error {
        if self.follows_password {
            return fault(
                "has an unknown parameter after the password; write a password's & as %26",
            );
        }
        self.refuse("is not a known parameter")
    }

    pub fn refuse_value(&self) -> Error {
        fault(format!("has a bad value for {}", self.name))
    }
}

pub(super) fn fault(fault: impl Display) -> Error {
    Error::Settings(format!("the database URL {fault}"))
}

/// Refuses the parameters with which other pools are sized and tuned.
pub(super) fn refuse_pool_settings(url: &Url) -> Result<(), Error> {
    for parameter in url.parameters() {
        let method = match parameter.name() {
            "pool_min" | "pool_max" => "size",
            "reset_connection" => "reset",
            "check_health" => "check_after",
            _ => continue,
        };
        return Err(parameter.refuse(format!("is a setting of the pool: use Builder::{method}")));
    }
    Ok(())
}
