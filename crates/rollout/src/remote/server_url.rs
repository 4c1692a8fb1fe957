//! Parses the addresses of rollout servers.

use reqwest::Url;

use crate::error::{Error, Result};

/// Returns the distinct base URLs, without a trailing slash or `/v1`, of `entries`. An entry can hold several
/// addresses, separated by commas or spaces, and the scheme defaults to `http`.
pub fn parse_server_urls(entries: &[String]) -> Result<Vec<String>> {
    let addresses = entries.iter().flat_map(|entry| entry.split([',', ' '])).filter(|address| !address.is_empty());
    let mut base_urls = Vec::new();
    for (address, server_number) in addresses.zip(1..) {
        let url = Url::parse(&if address.contains("://") { address.to_owned() } else { format!("http://{address}") });
        // A run stores its URLs, so they must have no part that could hold a secret.
        let is_accepted = |url: &Url| {
            ["http", "https"].contains(&url.scheme())
                && !url.authority().contains('@')
                && url.query().or(url.fragment()).is_none()
        };
        let url = url.ok().filter(is_accepted).ok_or(Error::InvalidServerUrl { server_number })?;
        let base_url = url.as_str().trim_end_matches('/').trim_end_matches("/v1").to_owned();
        if !base_urls.contains(&base_url) {
            base_urls.push(base_url);
        }
    }
    Ok(base_urls)
}

#[test]
fn server_urls_are_normalized_and_secrets_are_rejected() {
    let entries = ["a:1, HTTP://A:1/v1/", "https://b/pool/", "[::1]:2,"].map(String::from);
    assert_eq!(parse_server_urls(&entries).unwrap(), ["http://a:1", "https://b/pool", "http://[::1]:2"]);
    for entry in ["ftp://a", "a:port", "user:secret@a", "a?key=secret"] {
        assert!(parse_server_urls(&[entry.into()]).is_err(), "{entry}");
    }
}
