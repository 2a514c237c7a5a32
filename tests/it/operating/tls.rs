//! TLS, and the command line's options for it and for tokens.

use std::sync::Arc;

use rcgen::{BasicConstraints, CertificateParams, CertifiedIssuer, DnType, IsCa, KeyPair};
use tokio_rustls::rustls::{self, ClientConfig, ClientConnection, RootCertStore, StreamOwned};

use super::*;

/// An authority, whose certificate is `NAME.ca` among the broker's scratch files.
struct Authority(CertifiedIssuer<'static, KeyPair>);

impl Authority {
    fn new(broker: &Broker, name: &str) -> Self {
        let mut params = CertificateParams::default();
        params.is_ca = IsCa::Ca(BasicConstraints::Unconstrained);
        params.distinguished_name.push(DnType::CommonName, name);
        let issuer = CertifiedIssuer::self_signed(params, KeyPair::generate().unwrap()).unwrap();
        fs::write(broker.scratch().join(format!("{name}.ca")), issuer.pem()).unwrap();
        Self(issuer)
    }

    /// Writes `NAME.crt` and `NAME.key`, as an editor on Windows would save them.
    fn issue(&self, broker: &Broker, name: &str) {
        let key = KeyPair::generate().unwrap();
        let params = CertificateParams::new([broker.address("grpc").ip().to_string()]).unwrap();
        let certificate = params.signed_by(&key, &self.0).unwrap();
        for (extension, pem) in [("crt", certificate.pem()), ("key", key.serialize_pem())] {
            let saved = format!("\u{feff}{}", pem.trim_end().replace('\n', "\r\n"));
            fs::write(broker.scratch().join(name).with_extension(extension), saved).unwrap();
        }
    }
}

fn add_file(broker: &mut Broker, option: &str, file: &str) {
    let file = broker.scratch().join(file).display().to_string();
    broker.args.extend([option.into(), file]);
}

/// Restarts `broker` with a certificate for its address from the authority `first`.
fn secure(broker: &mut Broker) -> Authority {
    let authority = Authority::new(broker, "first");
    authority.issue(broker, "server");
    add_file(broker, "--tls-cert", "server.crt");
    add_file(broker, "--tls-key", "server.key");
    broker.restart();
    authority
}

#[test]
fn every_listener_serves_with_tls_and_a_token() {
    let mut broker = with_tokens(&["admin:*"], &[]);
    let (authority, root) = (secure(&mut broker), token("admin:*"));
    fs::write(broker.scratch().join("token"), format!("\u{feff}{root}\r\n")).unwrap();
    cli(&broker, &format!("list push jobs a --ca-cert first.ca --token {root}")).unwrap();
    assert_eq!(cli(&broker, "list pop jobs --ca-cert first.ca --token-file token").unwrap(), "a\n");
    assert_says(cli(&broker, "status --ca-cert first.ca"), "STOWQ_TOKEN");
    assert_says(cli(&broker, "status --token-file token"), "TLS");
    let by_system_roots = format!("status --server https://{}", broker.address("grpc"));
    assert_says(cli(&broker, &by_system_roots), "cert");

    let mut roots = RootCertStore::empty();
    roots.add(authority.0.der().clone()).unwrap();
    #[allow(deprecated, reason = "the broker has this provider too")]
    let provider = Arc::new(rustls::crypto::ring::default_provider());
    let config =
        ClientConfig::builder_with_provider(provider).with_safe_default_protocol_versions();
    let config = config.unwrap().with_root_certificates(roots).with_no_client_auth();
    let config = Arc::new(config);
    let connect = |listener| {
        let address = broker.address(listener);
        let connection = ClientConnection::new(config.clone(), address.ip().into()).unwrap();
        StreamOwned::new(connection, TcpStream::connect(address).unwrap())
    };
    let (mut redis, mut replies) = (connect("redis"), [0; 9]);
    write!(redis, "AUTH {root}\r\nLLEN jobs\r\n").unwrap();
    redis.read_exact(&mut replies).unwrap();
    assert_eq!(&replies, b"+OK\r\n:0\r\n");
    let stream = connect("http");
    let bearer = format!("Authorization: Bearer {root}");
    assert!(http_over(stream, "GET /metrics", &[&bearer], "").1.contains("stowq_produced_total 1"));
}

#[test]
fn only_a_client_certificate_from_the_named_authority_will_do() {
    let mut broker = Broker::start();
    Authority::new(&broker, "clients").issue(&broker, "friend");
    add_file(&mut broker, "--tls-client-ca", "clients.ca");
    secure(&mut broker).issue(&broker, "stranger");
    let status = |name| {
        let identity = format!("--client-cert {name}.crt --client-key {name}.key");
        cli(&broker, &format!("status --ca-cert first.ca {identity}"))
    };
    assert!(status("friend").unwrap().contains("serving"));
    assert!(status("stranger").is_err() && cli(&broker, "status --ca-cert first.ca").is_err());
}

#[tokio::test]
async fn a_reload_takes_a_new_certificate_unless_its_key_does_not_match() {
    let mut broker = Broker::start();
    secure(&mut broker);
    let key = broker.scratch().join("server.key");
    let old_key = fs::read(&key).unwrap();
    Authority::new(&broker, "second").issue(&broker, "server");
    let new_key = fs::read(&key).unwrap();
    let trusted =
        || ["first", "second"].map(|ca| cli(&broker, &format!("status --ca-cert {ca}.ca")).is_ok());

    fs::write(&key, old_key).unwrap();
    reload(&broker, "server.key: it does not go with").await;
    assert_eq!(trusted(), [true, false]);
    fs::write(&key, new_key).unwrap();
    reload(&broker, "reloaded").await;
    assert_eq!(trusted(), [false, true]);
}
