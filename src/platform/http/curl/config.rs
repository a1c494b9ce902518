//! Writes a request in the syntax of `curl --config`.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::base::environment;
use crate::base::error::Result;
use crate::platform::http::Request;

const SYSTEM_CA_DIRECTORY: &str = "/etc/ssl/certs";

static IS_LAZY_CA_DISABLED: AtomicBool = AtomicBool::new(false);

/// The options of one transfer, without its body.
pub(super) struct TransferConfig {
    pub text: String,
    /// Whether curl loads system authorities on demand instead of parsing its CA bundle.
    pub uses_lazy_ca: bool,
}

impl TransferConfig {
    /// Builds the options with which the curl at `program` sends `request`. Fails if a TLS path
    /// references an unset environment variable.
    pub fn new(request: &Request<'_>, program: &Path, uses_proxy: bool) -> Result<Self> {
        // With HTTP/2, curl would print trailers as if they were the end of the body.
        let text = "http1.1\nraw\ngloboff\nno-buffer\ndump-header = \"-\"\nconnect-timeout = 30\n";
        let mut config = Self { text: text.into(), uses_lazy_ca: false };
        config.add_option("proto", &format!("={}", request.url.scheme()));
        config.add_option("url", &request.url.format_absolute());
        config.add_option("request", request.method);
        if uses_proxy {
            // Otherwise the proxy's response to CONNECT would be parsed as the server's.
            config.text += "suppress-connect-headers\n";
        } else {
            config.add_option("noproxy", "*");
        }
        // `NAME:` removes one of curl's default headers, and `NAME;` sends an empty header.
        config.add_option("header", "Expect:");
        if request.is_header_missing("content-type") {
            config.add_option("header", "Content-Type:");
        }
        for (name, value) in request.get_wire_headers() {
            let is_blank = value.trim().is_empty();
            let header = if is_blank { format!("{name};") } else { format!("{name}: {value}") };
            config.add_option("header", &header);
        }
        if request.method == "HEAD" {
            config.text += "head\noutput = \"/dev/null\"\n";
        }
        config.add_tls_options(request, program)?;
        Ok(config)
    }

    fn add_option(&mut self, name: &str, value: &str) {
        let value = value.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n");
        self.text += &format!("{name} = \"{value}\"\n");
    }

    fn add_tls_options(&mut self, request: &Request<'_>, program: &Path) -> Result<()> {
        let tls = request.tls.cloned().unwrap_or_default();
        let expand = |path: Option<String>| path.as_deref().map(environment::expand_variables);
        if let Some(path) = expand(tls.key_file) {
            self.add_option("key", &path?);
        }
        if let Some(path) = expand(tls.cert_file) {
            // An unescaped colon would start a password.
            self.add_option("cert", &path?.replace(':', "\\:"));
        }
        let ca_file = expand(tls.ca_file).transpose()?;
        if let Some(path) = ca_file.or_else(|| environment::get_variable("CURL_CA_BUNDLE")) {
            self.add_option("cacert", &path);
            // Otherwise curl also trusts the authorities in its default directory.
            self.add_option("capath", "/dev/null");
        } else if let Some(certificate) = find_lazy_ca_certificate(program) {
            self.add_option("cacert", certificate);
            self.add_option("capath", SYSTEM_CA_DIRECTORY);
            self.uses_lazy_ca = true;
        }
        Ok(())
    }
}

/// Returns one certificate of the system's hashed CA directory, if the system's curl may use that
/// directory in place of its CA bundle. Parsing the bundle is two thirds of curl's start-up time,
/// and curl skips it only when it is given another CA file.
fn find_lazy_ca_certificate(program: &Path) -> Option<&'static str> {
    static CERTIFICATE: OnceLock<Option<String>> = OnceLock::new();
    let is_overridden = ["SSL_CERT_FILE", "SSL_CERT_DIR"].map(environment::get_variable);
    let is_system_curl = ["/usr/bin/curl", "/bin/curl"].map(Path::new).contains(&program);
    if IS_LAZY_CA_DISABLED.load(Relaxed) || !is_system_curl || is_overridden != [None, None] {
        return None;
    }
    let find_certificate = || {
        let mut paths = std::fs::read_dir(SYSTEM_CA_DIRECTORY).ok()?.flatten().map(|e| e.path());
        let path = paths.find(|path| path.as_os_str().as_bytes().ends_with(b".0"))?;
        path.into_os_string().into_string().ok()
    };
    CERTIFICATE.get_or_init(find_certificate).as_deref()
}

/// Makes later transfers use curl's default CA bundle, which may have authorities that the hashed
/// directory lacks.
pub(super) fn disable_lazy_ca() {
    IS_LAZY_CA_DISABLED.store(true, Relaxed);
}
