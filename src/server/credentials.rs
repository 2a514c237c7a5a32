//! The files that say who the broker is and who may use it. They are read at start and on reload.

use std::{
    fmt::Display,
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    sync::Arc,
};

use tokio_rustls::rustls::{
    RootCertStore, ServerConfig,
    pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    server::WebPkiClientVerifier,
};

use super::Config;
use crate::{
    broker::gate::TokenFile,
    model::{Error, Reason, Result},
};

pub struct Credentials {
    pub tokens: Option<TokenFile>,
    pub tls: Option<Arc<ServerConfig>>,
}

impl Credentials {
    pub fn read(config: &Config) -> Result<Self> {
        let tls = match (&config.tls_cert, &config.tls_key, &config.tls_client_ca) {
            (None, None, None) => None,
            (Some(chain), Some(key), client_ca) => Some(Arc::new(tls(chain, key, client_ca)?)),
            _ => return Err(Reason::InvalidArgument.because("TLS needs --tls-cert and --tls-key")),
        };
        Ok(Self { tokens: config.tokens.as_deref().map(tokens).transpose()?, tls })
    }
}

fn fault(file: &Path, what: impl Display) -> Error {
    Reason::InvalidArgument.because(format!("{}: {what}", file.display()))
}

fn text(file: &Path) -> Result<String> {
    let text = fs::read_to_string(file).map_err(Error::in_file(file.display()))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}

fn secret(file: &Path) -> Result<String> {
    if fs::metadata(file).is_ok_and(|found| found.permissions().mode() & 0o004 != 0) {
        tracing::warn!(?file, "every user of this machine can read this secret; run chmod o-r");
    }
    text(file)
}

fn tokens(file: &Path) -> Result<TokenFile> {
    TokenFile::parse(&secret(file)?).map_err(|error| fault(file, error))
}

/// The parser's own errors quote the file, which may hold a key, so they are not passed on.
fn certificates(file: &Path) -> Result<Vec<CertificateDer<'static>>> {
    let found =
        CertificateDer::pem_slice_iter(text(file)?.as_bytes()).collect::<Result<Vec<_>, _>>();
    let found = found.ok().filter(|found| !found.is_empty());
    found.ok_or_else(|| fault(file, "it is not a list of certificates in PEM"))
}

fn tls(chain: &Path, key: &Path, client_ca: &Option<PathBuf>) -> Result<ServerConfig> {
    #[allow(deprecated, reason = "ring has no post-quantum key exchange, as the docs say")]
    let provider = Arc::new(tokio_rustls::rustls::crypto::ring::default_provider());
    let verifier = match client_ca {
        None => WebPkiClientVerifier::no_client_auth(),
        Some(file) => {
            let mut roots = RootCertStore::empty();
            for certificate in certificates(file)? {
                roots.add(certificate).map_err(|error| fault(file, error))?;
            }
            WebPkiClientVerifier::builder_with_provider(roots.into(), provider.clone())
                .build()
                .map_err(|error| fault(file, error))?
        }
    };
    let private = PrivateKeyDer::from_pem_slice(secret(key)?.as_bytes())
        .map_err(|_| fault(key, "it is not an unencrypted private key in PEM"))?;
    let config = ServerConfig::builder_with_provider(provider)
        .with_safe_default_protocol_versions()
        .expect("ring has them all")
        .with_client_cert_verifier(verifier);
    config.with_single_cert(certificates(chain)?, private).map_err(|error| {
        fault(key, format_args!("it does not go with {}: {error}", chain.display()))
    })
}
