//! A private CA, with a certificate for `localhost` and one for a client.

use std::{fs, os::unix::fs::PermissionsExt};

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::process::Folder;

pub struct Certificates(Folder);

impl Certificates {
    pub fn generate() -> Self {
        let folder = Folder::create();
        let named = |name: &str| {
            let mut params = CertificateParams::new([name.to_owned()]).expect("a name");
            params.distinguished_name.push(DnType::CommonName, name);
            (params, KeyPair::generate().expect("a key"))
        };
        let (mut params, key) = named("ca");
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        let ca = CertifiedIssuer::self_signed(params, key).expect("a CA");
        folder.write("ca.pem", ca.pem());
        for (file, name) in [("server", "localhost"), ("client", "relay")] {
            let (params, key) = named(name);
            folder.write(
                &format!("{file}.pem"),
                params.signed_by(&key, &ca).expect("a certificate").pem(),
            );
            let key = folder.write(&format!("{file}.key"), key.serialize_pem());
            fs::set_permissions(key, fs::Permissions::from_mode(0o600)).expect("to own the key");
        }
        Self(folder)
    }

    pub fn path(&self, name: &str) -> String {
        self.0.path().join(name).display().to_string()
    }
}
