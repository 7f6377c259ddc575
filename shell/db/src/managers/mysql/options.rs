//! From a URL to the driver's options.

use mysql::{Opts, OptsBuilder, PoolOpts, UrlError};

use crate::error::Error;
use crate::managers::url::{self, NEEDS_TLS_FEATURE, Parameter, Url};

/// The driver's name for each file of TLS, and then the names that the `mysql` client has for it.
const TLS_FILES: [[&str; 3]; 3] = [
    ["root_cert_path", "ssl-ca", "ssl_ca"],
    ["cert_chain_path", "ssl-cert", "ssl_cert"],
    ["priv_key_path", "ssl-key", "ssl_key"],
];
const TLS_MODE: [&str; 3] = ["ssl-mode", "ssl_mode", "sslmode"];
const OTHER_TLS_PARAMETERS: [&str; 4] = [
    "danger_skip_domain_validation",
    "danger_accept_invalid_certs",
    "cipher_suites",
    "pkcs12_path",
];

pub(super) fn from_url(url: &str) -> Result<Opts, Error> {
    let mut url = Url::parse(url)?;
    url::refuse_pool_settings(&url)?;
    refuse_ineffective(&url)?;
    let tls = take_tls(&mut url)?;
    let opts = Opts::from_url(&format!("{}?{}", url.base(), url.query()));
    let opts = opts.map_err(|error| explain(&url, error))?;
    let opts = OptsBuilder::from_opts(opts).from_hash_map(&tls.into_iter().collect());
    Ok(opts.map_err(|error| explain(&url, error))?.into())
}

/// Why options that were not made from a URL cannot be honoured, if they cannot.
pub(super) fn fault(opts: &Opts) -> Option<String> {
    if *opts.get_pool_opts() != PoolOpts::default() {
        let names = "pool_min, pool_max, reset_connection and check_health";
        Some(format!("{names} are for the driver's own pool: use Pool::builder"))
    } else if opts.get_ssl_opts().is_some() && !driver_has_tls() {
        Some(format!("TLS {NEEDS_TLS_FEATURE}"))
    } else {
        None
    }
}

/// The driver asks rustls for the process's provider, which panics if none was chosen and the
/// program is built with two.
pub(super) fn ensure_crypto_provider() {
    #[cfg(feature = "tls")]
    if rustls::crypto::CryptoProvider::get_default().is_none() {
        let _ = rustls::crypto::aws_lc_rs::default_provider().install_default();
    }
}

/// Without TLS the driver still takes its options, and panics at the handshake. A program may
/// have turned on the driver's feature by itself, so only the driver can tell.
fn driver_has_tls() -> bool {
    let probes = ["cert_chain_path=a&priv_key_path=b", "pkcs12_path=a"];
    probes.iter().any(|probe| Opts::from_url(&format!("mysql://host?{probe}")).is_ok())
}

fn is_about_tls(name: &str) -> bool {
    TLS_FILES.as_flattened().iter().chain(&OTHER_TLS_PARAMETERS).any(|&known| known == name)
}

fn disables_tls(mode: &Parameter) -> bool {
    matches!(&*mode.value().to_ascii_lowercase(), "disabled" | "disable")
}

/// Refuses what the driver would take and then not act on.
fn refuse_ineffective(url: &Url) -> Result<(), Error> {
    let mode = TLS_MODE.iter().find_map(|name| url.get(name));
    for parameter in url.parameters() {
        let name = parameter.name();
        let wants_tls = is_about_tls(name) || TLS_MODE.contains(&name) && !disables_tls(parameter);
        let needs_tcp = wants_tls || name.starts_with("tcp_") || matches!(name, "host" | "port");
        let reason = if name == "prefer_socket" && parameter.value() == "true" {
            "could reach another server through a tunnel: name the path with socket="
        } else if needs_tcp && url.get("socket").is_some() {
            "has no effect on a Unix socket"
        } else if name.starts_with("tcp_keepalive_probe")
            && url.get("tcp_keepalive_time_ms").is_none()
        {
            "has no effect without tcp_keepalive_time_ms"
        } else if wants_tls && mode.is_some_and(disables_tls) {
            "has no effect while TLS is disabled"
        } else if name.starts_with("danger_") && mode.is_some() {
            "cannot be combined with ssl-mode"
        } else if wants_tls && !driver_has_tls() {
            NEEDS_TLS_FEATURE
        } else {
            continue;
        };
        return Err(parameter.refuse(reason));
    }
    Ok(())
}

/// Removes the parameters of TLS from `url`, and returns them in the driver's terms.
fn take_tls(url: &mut Url) -> Result<Vec<(String, String)>, Error> {
    let mut tls = Vec::new();
    for names in TLS_FILES {
        if let Some(parameter) = url.take(&names)? {
            tls.push((names[0].to_owned(), parameter.file()?.display().to_string()));
        }
    }
    let has = |wanted: &str| tls.iter().any(|(name, _)| name == wanted);
    if has("cert_chain_path") != has("priv_key_path") {
        return Err(url::fault("needs both ssl-cert and ssl-key, or neither"));
    }
    if let Some(mode) = url.take(&TLS_MODE)?.filter(|mode| !disables_tls(mode)) {
        let verifies = match &*mode.value().to_ascii_lowercase().replace('-', "_") {
            "required" | "require" => has("root_cert_path"),
            "verify_identity" | "verify_full" => true,
            // The driver trusts the public authorities beside ssl-ca, so without the name's check
            // it would take anybody's certificate.
            "verify_ca" => return Err(mode.refuse("cannot be VERIFY_CA here: use VERIFY_IDENTITY")),
            _ => return Err(mode.refuse("must be DISABLED, REQUIRED or VERIFY_IDENTITY")),
        };
        tls.push(("danger_accept_invalid_certs".into(), (!verifies).to_string()));
    }
    for name in OTHER_TLS_PARAMETERS {
        tls.extend(url.take(&[name])?.map(|found| (name.into(), found.value().into())));
    }
    if tls.iter().any(|(name, _)| name == "pkcs12_path") {
        let password = url.take(&["pkcs12_pass"])?;
        tls.extend(password.map(|found| (found.name().into(), found.value().into())));
    }
    if !tls.is_empty() {
        ensure_crypto_provider();
    }
    Ok(tls)
}

fn explain(url: &Url, error: UrlError) -> Error {
    match error {
        UrlError::ParseError(error) => url::fault(format!("is malformed: {error}")),
        UrlError::InvalidValue(name, _) => match url.get(&name) {
            Some(parameter) => parameter.refuse_value(),
            None => url::fault(format!("has a bad value for {name}")),
        },
        UrlError::UnknownParameter(name) => url
            .get(&name)
            .map_or_else(|| url::fault("has an unknown parameter"), Parameter::refuse_as_unknown),
        UrlError::FeatureRequired(feature, name) => {
            url::fault(format!("has {name}, which needs the mysql crate's feature {feature}"))
        }
        _ => url::fault("must look like mysql://user:password@host:port/database"),
    }
}
