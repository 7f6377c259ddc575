//! What a URL says about TLS, in libpq's terms.

use crate::error::Error;
use crate::managers::url::{self, Parameter, Url};

/// Each mode demands more than the one before.
#[derive(Clone, Copy, PartialEq, PartialOrd)]
pub(super) enum Mode {
    Disable,
    Prefer,
    Require,
    VerifyCa,
    VerifyFull,
}

/// The parameters that only a build with TLS can honour.
pub(super) const TLS_ONLY: [&str; 4] = ["sslrootcert", "sslcert", "sslkey", "sslnegotiation"];

/// The `sslmode`. Naming an authority has the certificate checked, and any other parameter of TLS
/// makes TLS required, since that parameter would have no effect on a plain link.
pub(super) fn mode(url: &Url) -> Result<Mode, Error> {
    let given = url.get("sslmode").map(|parameter| match parameter.value() {
        "disable" => Ok(Mode::Disable),
        "prefer" => Ok(Mode::Prefer),
        "require" => Ok(Mode::Require),
        "verify-ca" => Ok(Mode::VerifyCa),
        "verify-full" => Ok(Mode::VerifyFull),
        _ => Err(parameter.refuse("must be disable, prefer, require, verify-ca or verify-full")),
    });
    let root = url.get("sslrootcert").map(Parameter::value);
    Ok(match (given.transpose()?, root, TLS_ONLY.iter().find_map(|name| url.get(name))) {
        (Some(Mode::Disable | Mode::Prefer), _, Some(parameter)) => {
            return Err(parameter.refuse("needs sslmode=require or stricter"));
        }
        // Anybody can get a certificate from a public authority, so only its name proves anything.
        (Some(Mode::VerifyCa), None | Some("system"), _) => {
            return Err(url::fault("has sslmode=verify-ca, which needs a file as sslrootcert"));
        }
        (None, Some(_), _) | (Some(Mode::Require), Some("system"), _) => Mode::VerifyFull,
        (Some(Mode::Require), Some(_), _) => Mode::VerifyCa,
        (Some(mode), ..) => mode,
        (None, None, Some(_)) => Mode::Require,
        (None, None, None) => Mode::Prefer,
    })
}

/// The parameter to blame when TLS is required and cannot be had.
pub(super) fn first_parameter<'u>(url: &'u Url) -> Option<&'u Parameter<'u>> {
    ["sslmode"].iter().chain(&TLS_ONLY).find_map(|name| url.get(name))
}
