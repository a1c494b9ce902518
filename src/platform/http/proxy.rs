//! Selects the proxy for a URL from the environment, by curl's rules.

use std::net::IpAddr;

use super::Url;
use crate::base::environment;

/// Returns the proxy for `url` as the environment specifies it. Loopback hosts have no proxy.
pub(super) fn select_proxy(url: &Url) -> Option<String> {
    select_proxy_from(url, &environment::get_variable)
}

/// Parses `proxy`, or returns `None` unless it is a plain HTTP proxy with an explicit port.
pub(super) fn parse_http_proxy(proxy: &str) -> Option<Url> {
    let url = Url::parse_or_http(proxy).ok().filter(|url| !url.is_https())?;
    // Without a port curl uses 1080, so curl handles that case.
    (url.port() != 80 || proxy.trim_end_matches('/').ends_with(":80")).then_some(url)
}

fn select_proxy_from(url: &Url, get_variable: &dyn Fn(&str) -> Option<String>) -> Option<String> {
    if url.is_loopback() || url.ip().is_some_and(|ip| ip.is_unspecified()) {
        return None;
    }
    let get_in_either_case =
        |name: &str| get_variable(name).or_else(|| get_variable(&name.to_uppercase()));
    // A CGI request can set HTTP_PROXY, so only the lower-case name counts.
    let scheme_proxy =
        if url.is_https() { get_in_either_case("https_proxy") } else { get_variable("http_proxy") };
    let proxy = scheme_proxy.or_else(|| get_in_either_case("all_proxy"))?;
    let no_proxy = get_in_either_case("no_proxy").unwrap_or_default();
    let mut no_proxy = no_proxy.split([',', ' ']).filter(|entry| !entry.is_empty());
    (!no_proxy.any(|entry| matches_no_proxy_entry(entry, url))).then_some(proxy)
}

fn matches_no_proxy_entry(entry: &str, url: &Url) -> bool {
    if entry == "*" {
        return true;
    }
    if let Some(ip) = url.ip() {
        return is_in_network(ip, entry).unwrap_or(false);
    }
    let domain = entry.trim_matches('.').to_ascii_lowercase();
    let prefix = url.host().trim_end_matches('.').strip_suffix(&domain);
    prefix.is_some_and(|prefix| prefix.is_empty() || prefix.ends_with('.'))
}

/// Returns whether `ip` is in `network`, which is `ADDRESS[/BITS]`, or `None` if that is invalid.
fn is_in_network(ip: IpAddr, network: &str) -> Option<bool> {
    let (base, bits) = network.split_once('/').unwrap_or((network, "128"));
    let shared_bits = match (ip, base.trim_matches(['[', ']']).parse().ok()?) {
        (ip, base) if ip == base => return Some(true),
        (IpAddr::V4(ip), IpAddr::V4(base)) => (ip.to_bits() ^ base.to_bits()).leading_zeros(),
        (IpAddr::V6(ip), IpAddr::V6(base)) => (ip.to_bits() ^ base.to_bits()).leading_zeros(),
        _ => return None,
    };
    Some(shared_bits >= bits.parse().ok()?)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn select_with_variables(url: &str, variables: &[(&str, &str)]) -> Option<String> {
        let get_variable = |name: &str| variables.iter().find(|v| v.0 == name).map(|v| v.1.into());
        select_proxy_from(&Url::parse(url).unwrap(), &get_variable)
    }

    #[test]
    fn each_scheme_has_its_variable() {
        let variables = [("HTTP_PROXY", "cgi"), ("HTTPS_PROXY", "secure"), ("ALL_PROXY", "any")];
        assert_eq!(select_with_variables("https://a.test", &variables).unwrap(), "secure");
        assert_eq!(select_with_variables("http://a.test", &variables).unwrap(), "any");
        assert_eq!(select_with_variables("https://localhost", &variables), None);
    }

    #[test]
    fn no_proxy_takes_domains_addresses_and_networks() {
        let variables =
            [("http_proxy", "p"), ("NO_PROXY", ".Corp.test, 10.0.0.0/8,192.0.2.1,fd00::/8")];
        let is_direct =
            |host: &str| select_with_variables(&format!("http://{host}"), &variables).is_none();
        assert!(
            ["corp.test", "a.corp.test", "10.9.8.7", "192.0.2.1", "[fd00::1]"]
                .into_iter()
                .all(is_direct)
        );
        assert!(!["notcorp.test", "11.0.0.1", "192.0.2.0", "[fe00::1]"].into_iter().any(is_direct));
    }
}
