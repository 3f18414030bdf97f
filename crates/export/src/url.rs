//! The addresses of servers.

use anyhow::{Result, ensure};
use ureq::http::Uri;

const SECRET_MARKS: [char; 2] = ['@', '?'];

/// It may be unfit for other reasons, which [`check_url`] gives without repeating it.
pub fn server_url(text: &str) -> Result<String, &'static str> {
    let is_http = text.parse().is_ok_and(|uri: Uri| matches!(uri.scheme_str(), Some("http" | "https")));
    let url = (is_http || text.contains(SECRET_MARKS)).then(|| text.trim_end_matches('/').into());
    url.ok_or("write it as http://HOST:PORT or https://HOST:PORT")
}

pub(crate) fn check_url(url: &str, has_certificates: bool, option: &str) -> Result<()> {
    ensure!(
        !url.contains(SECRET_MARKS),
        "{option} may hold no credentials or parameters: they have options of their own"
    );
    ensure!(
        !has_certificates || url.starts_with("https:"),
        "{option} is given certificates, and so must be https"
    );
    Ok(())
}
