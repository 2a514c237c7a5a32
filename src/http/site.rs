//! Keeps other web sites from reading the broker, or acting on it, through a visitor's browser.

use std::net::IpAddr;

use axum::http::{HeaderMap, HeaderName, header, uri::Authority};
use tonic::Status;

fn text(headers: &HeaderMap, name: HeaderName) -> Option<&str> {
    headers.get(name).map(|value| value.to_str().unwrap_or_default())
}

/// A site can point its own name at this machine, and the browser then takes the broker for a part
/// of that site. Only a name that no stranger controls rules that out, or a token.
pub fn check_host(headers: &HeaderMap, allowed: &[String]) -> Result<(), Status> {
    let authority = text(headers, header::HOST).and_then(|host| host.parse::<Authority>().ok());
    let host = authority.as_ref().map_or("", Authority::host);
    let mut names = allowed.iter().map(String::as_str).chain(["localhost"]);
    if host.trim_matches(['[', ']']).parse::<IpAddr>().is_ok()
        || names.any(|name| name.eq_ignore_ascii_case(host))
    {
        return Ok(());
    }
    Err(Status::permission_denied(format!(
        "a broker with no tokens does not answer to the name {host:?}; use its address, or start it \
         with --http-host"
    )))
}

/// A browser names the site behind every request that could read a reply or change something.
pub fn check_origin(headers: &HeaderMap) -> Result<(), Status> {
    let Some(origin) = text(headers, header::ORIGIN) else { return Ok(()) };
    match (origin.split_once("://"), text(headers, header::HOST)) {
        (Some((_, site)), Some(host)) if site.eq_ignore_ascii_case(host) => Ok(()),
        _ => Err(Status::permission_denied(
            "the request comes from another web site; a proxy must pass the Host header on",
        )),
    }
}
