//! An authority, the certificates that it has signed, and another authority, in a temporary folder.

use std::process::Command;

use tempfile::TempDir;

pub struct Certificates(TempDir);

impl Certificates {
    /// Makes `ca`, `stranger`, `server` and `client`, each as `.pem` and `.key`. The server's names
    /// are `localhost` and `db.test`, but not its address.
    pub fn new() -> Self {
        let certificates = Self(TempDir::new().unwrap());
        let signed = "-CA ca.pem -CAkey ca.key -addext basicConstraints=CA:FALSE";
        let server = format!("{signed} -addext subjectAltName=DNS:localhost,DNS:db.test");
        for (name, options) in
            [("ca", ""), ("stranger", ""), ("server", &*server), ("client", signed)]
        {
            let arguments = format!(
                "req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 \
                 -subj /CN={name} -keyout {name}.key -out {name}.pem {options}"
            );
            let mut openssl = Command::new("openssl");
            openssl.args(arguments.split_whitespace()).current_dir(&certificates.0);
            let output = openssl.output().expect("openssl is on the PATH");
            assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        }
        certificates
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}
