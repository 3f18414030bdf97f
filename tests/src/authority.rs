//! Certificates for one test.

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};

use crate::Scratch;

pub struct Authority {
    issuer: CertifiedIssuer<'static, KeyPair>,
    scratch: Scratch,
}

impl Default for Authority {
    fn default() -> Self {
        let mut parameters = CertificateParams::default();
        parameters.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        parameters.distinguished_name.push(DnType::CommonName, "test authority");
        let issuer = CertifiedIssuer::self_signed(parameters, KeyPair::generate().unwrap()).unwrap();
        let authority = Self { issuer, scratch: Scratch::default() };
        std::fs::write(authority.certificate(), authority.issuer.pem()).unwrap();
        authority
    }
}

impl Authority {
    pub fn certificate(&self) -> String {
        self.scratch.path("ca.crt")
    }

    /// The paths of a certificate for these names and of its key.
    pub fn issue(&self, names: &[&str]) -> [String; 2] {
        let key = KeyPair::generate().unwrap();
        let parameters =
            CertificateParams::new(names.iter().map(|name| name.to_string()).collect::<Vec<_>>());
        let certificate = parameters.unwrap().signed_by(&key, &self.issuer).unwrap();
        [("crt", certificate.pem()), ("key", key.serialize_pem())].map(|(kind, pem)| {
            let path = self.scratch.path(&format!("{}.{kind}", names[0]));
            std::fs::write(&path, pem).map(|()| path).unwrap()
        })
    }
}
