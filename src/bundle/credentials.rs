//! Recognizes credentials in files and specs that are about to be packed.

use crate::base::environment;
use crate::base::error::{Error, SourceLocation};
use crate::base::setting::Setting;
use crate::base::text;
use crate::format::document::DocumentNode;
use crate::platform::http::Url;
use crate::sys::memory::find_bytes;

const CREDENTIAL_FILES: [&str; 6] =
    [".env", ".envrc", ".netrc", "_netrc", ".pgpass", ".git-credentials"];
/// The parts of a name that mark a dotenv file as a template, as in `.env.example`.
const TEMPLATE_MARKERS: [&str; 8] =
    ["example", "sample", "template", "tmpl", "tpl", "dist", "defaults", "schema"];
/// The last word of a variable or header name whose value is a secret.
const SECRET_WORDS: [&str; 14] = [
    "token",
    "secret",
    "password",
    "passwd",
    "pass",
    "passphrase",
    "pgpassword",
    "apikey",
    "pat",
    "auth",
    "authorization",
    "cookie",
    "credential",
    "credentials",
];
/// The words that make a following "key" a secret.
const KEY_QUALIFIERS: [&str; 6] = ["api", "access", "secret", "private", "subscription", "license"];
const PLACEHOLDERS: [&str; 7] =
    ["disabled", "enabled", "unused", "placeholder", "include", "required", "optional"];
/// The prefixes that providers give their tokens.
const TOKEN_PREFIXES: [&str; 16] = [
    "ghp_",
    "gho_",
    "ghs_",
    "ghu_",
    "github_pat_",
    "glpat-",
    "sk-",
    "sk_live_",
    "xoxb-",
    "xoxp-",
    "xapp-",
    "hf_",
    "npm_",
    "AKIA",
    "AIza",
    "eyJ",
];

/// Returns a description of the credential that a file is, if any. `prefix` is the start of its
/// `size` bytes.
pub fn classify_file(path: &str, size: u64, prefix: &[u8]) -> Option<&'static str> {
    let path = path.to_ascii_lowercase();
    let name = path.rsplit('/').next().unwrap_or(&path);
    let is_template = || name.split(['.', '-', '_']).any(|part| TEMPLATE_MARKERS.contains(&part));
    let is_dotenv_variant = name.starts_with(".env.") && !is_template();
    if CREDENTIAL_FILES.contains(&name) || is_dotenv_variant || path.ends_with(".aws/credentials") {
        return Some("a credential file");
    }
    let is_configuration = [".npmrc", ".pypirc"].contains(&name)
        || path.ends_with(".git/config")
        || name.ends_with(".env") && !is_template();
    if is_configuration && String::from_utf8_lossy(prefix).lines().any(is_secret_assignment) {
        return Some("a configuration file with a token or password");
    }
    let has_key = match prefix {
        // UTF-16 with a byte order mark, as Windows PowerShell redirects output.
        [0xff, 0xfe, rest @ ..] | [0xfe, 0xff, rest @ ..] => {
            has_armored_key(&rest.iter().copied().filter(|byte| *byte != 0).collect::<Vec<_>>())
        }
        _ => {
            is_der_key(size, prefix)
                || prefix.starts_with(b"PuTTY-User-Key-File-")
                || has_armored_key(prefix)
        }
    };
    has_key.then_some("a file with a private key")
}

/// Returns whether a file is one DER sequence that starts like a PKCS #1, #8 or #12 or SEC 1 key.
fn is_der_key(size: u64, prefix: &[u8]) -> bool {
    let (total_length, body) = match prefix {
        [0x30, 0x82, high, low, body @ ..] => {
            (u64::from(u16::from_be_bytes([*high, *low])) + 4, body)
        }
        [0x30, 0x81, length, body @ ..] => (u64::from(*length) + 3, body),
        [0x30, length, body @ ..] => (u64::from(*length) + 2, body),
        _ => return false,
    };
    total_length == size
        && matches!(body, [2, 1, 0, 2 | 0x30, ..] | [2, 1, 1, 4, ..] | [2, 1, 3, 0x30, ..])
}

/// Returns whether `content` has a PEM or OpenPGP private key header followed by key data. The
/// key may be indented, or be a JSON string with escaped line breaks.
fn has_armored_key(mut content: &[u8]) -> bool {
    const MARKER: &[u8] = b"PRIVATE KEY";
    const MIN_BASE64_RUN: usize = 48;
    while let Some(index) = find_bytes(content, MARKER) {
        let (before, after) = (&content[..index], &content[index + MARKER.len()..]);
        let label = &before[before.len().saturating_sub(24)..];
        content = after;
        let Some(body) = after.trim_prefix(b" BLOCK").strip_prefix(b"-----") else { continue };
        let body = &body[..body.len().min(256)];
        let body = &body[..find_bytes(body, b"-----").unwrap_or(body.len())];
        let mut runs = body.split(|byte| !byte.is_ascii_alphanumeric() && !b"+/".contains(byte));
        if find_bytes(label, b"-----BEGIN ").is_some()
            && runs.any(|run| run.len() >= MIN_BASE64_RUN)
        {
            return true;
        }
    }
    false
}

fn is_secret_assignment(line: &str) -> bool {
    let (name, value) = line.split_once('=').unwrap_or_default();
    let name = if name.trim() == "extraheader" { "authorization" } else { name };
    !name.trim_start().starts_with(['#', ';']) && is_literal_secret(name, value)
}

/// Adds an error to `problems` for each literal token in an `env` or `headers` object or an `args`
/// list at or below `node`. The errors give no value.
pub fn find_literal_tokens(node: DocumentNode<'_>, problems: &mut Vec<Error>) {
    node.items().for_each(|item| find_literal_tokens(item, problems));
    for (field, value) in node.members() {
        let mut report = |secret: DocumentNode<'_>, subject: String, hint: &str| {
            let message =
                format!("{subject} is a literal secret, which anyone with the bundle could read");
            let location = SourceLocation { excerpt: None, ..secret.get_location() };
            let hint = format!("{hint}; or pack it on purpose with {} FLOW", Setting::Include);
            if !problems.iter().any(|problem| problem.location() == Some(&location)) {
                problems.push(Error::new(message).with_location(location).with_hint(hint));
            }
        };
        let hint = match field {
            "headers" => {
                "move it to \"sensitive_headers\", with a variable as in \"Bearer $TOKEN\""
            }
            _ => "write \"$NAME\" in \"env\", and set that variable where the bundle runs",
        };
        for (name, member) in value.members().filter(|_| matches!(field, "env" | "headers")) {
            if member.as_text().is_some_and(|text| is_literal_secret(name, text)) {
                report(
                    member,
                    format!("{} in \"{field}\"", text::format_quoted_list([name])),
                    hint,
                );
            }
        }
        for (index, item) in
            value.items().enumerate().filter(|_| matches!(field, "args" | "command"))
        {
            if item.as_text().is_some_and(|text| is_literal_secret("", text)) {
                report(item, format!("{field}[{index}]"), hint);
            }
        }
        find_literal_tokens(value, problems);
    }
}

/// Returns whether `value`, the value of the variable or header `name`, is a literal secret.
fn is_literal_secret(name: &str, value: &str) -> bool {
    let is_random = |word: &str| {
        word.len() >= 20
            && word.contains(|c: char| c.is_ascii_digit())
            && word.contains(|c: char| c.is_ascii_alphabetic())
    };
    let is_token = |word: &str| {
        is_random(word) && TOKEN_PREFIXES.iter().any(|prefix| word.starts_with(prefix))
    };
    if value.split(|c: char| !c.is_ascii_alphanumeric() && !"_-".contains(c)).any(is_token) {
        return true;
    }
    if value.contains("{{") || environment::find_variable_names(value).next().is_some() {
        return false;
    }
    if let Some((_, rest)) = value.split_once("://") {
        let authority = rest.split(['/', '?', '#']).next().unwrap_or(rest);
        let (login, host) = authority.rsplit_once('@').unwrap_or_default();
        let is_loopback = Url::parse_or_http(host).is_ok_and(|url| url.is_loopback());
        return !is_loopback
            && login.split_once(':').is_some_and(|(_, password)| !password.is_empty());
    }
    // The last word skips an authentication scheme such as "Bearer".
    let secret = value.split_whitespace().next_back().unwrap_or_default();
    let is_placeholder = secret.len() < 6
        || secret.starts_with(['/', '~', '<'])
        || secret.starts_with("./")
        || ["bearer"].iter().chain(&PLACEHOLDERS).any(|word| secret.eq_ignore_ascii_case(word));
    let name = split_words(name);
    let mut words = name.split_whitespace().rev();
    let is_secret_name = match (words.next(), words.next()) {
        (Some("key"), Some("idempotency" | "public" | "cache")) => false,
        (Some("key"), qualifier) => {
            is_random(secret) || qualifier.is_some_and(|word| KEY_QUALIFIERS.contains(&word))
        }
        (last_word, _) => last_word.is_some_and(|word| SECRET_WORDS.contains(&word)),
    };
    is_secret_name && !is_placeholder
}

/// Returns the words of a snake case, kebab case or camel case `name`, in lower case and separated
/// by spaces.
fn split_words(name: &str) -> String {
    let (mut words, mut previous) = (String::new(), ' ');
    for character in name.chars() {
        if previous.is_ascii_lowercase() && character.is_ascii_uppercase() {
            words.push(' ');
        }
        words.push(if character.is_ascii_alphabetic() {
            character.to_ascii_lowercase()
        } else {
            ' '
        });
        previous = character;
    }
    words
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_recognized_by_name_or_by_value() {
        let token = format!("ghp_{}", "a1".repeat(18));
        for (name, value) in [
            ("Authorization", "Bearer abcdef123"),
            ("x-api-key", "abcdef123"),
            ("DB_PASSWORD", "hunter2"),
            ("clientSecret", "abcdef123"),
            ("STRIPE_KEY", "0123456789abcdef01234567"),
            ("DATABASE_URL", "postgres://app:hunter2@db.example.org/app"),
            ("OPTIONS", &format!("--user $USER --token={token}")),
        ] {
            assert!(is_literal_secret(name, value), "{name}");
        }
    }

    #[test]
    fn references_and_settings_are_not_secrets() {
        for (name, value) in [
            ("GITHUB_TOKEN", "$GITHUB_TOKEN"),
            ("Authorization", "Bearer {{token}}"),
            ("API_KEY", ""),
            ("MAX_TOKENS", "100000"),
            ("TOKEN_FILE", "token.json"),
            ("GOOGLE_APPLICATION_CREDENTIALS", "/etc/app/credentials.json"),
            ("SORT_KEY", "created_at"),
            ("USE_AUTH", "false"),
            ("Idempotency-Key", "8e03978e-40d5-43e8-bc93-6894a57f9324"),
            ("DATABASE_URL", "postgres://app:app@localhost:5432/app"),
            ("MODEL", "sk-learn"),
        ] {
            assert!(!is_literal_secret(name, value), "{name}");
        }
    }

    #[test]
    fn binary_keys_and_env_files_are_recognized_by_content() {
        let ed25519_key = [&b"\x30\x2e\x02\x01\x00\x30"[..], &[7; 42]].concat();
        assert!(classify_file("key.der", 48, &ed25519_key).is_some());
        assert!(classify_file("data.bin", 49, &ed25519_key).is_none());
        let classify_text = |name, text: &str| classify_file(name, 99, text.as_bytes());
        assert!(classify_text("prod.env", "PORT=80\r\nexport DB_PASSWORD=hunter2\r\n").is_some());
        assert!(classify_text("prod.env", "PORT=80").is_none());
        assert!(classify_text("example.env", "DB_PASSWORD=hunter2").is_none());
    }

    #[test]
    fn private_keys_need_a_header_and_key_data() {
        let is_key = |text: &str| classify_file("a", text.len() as u64, text.as_bytes()).is_some();
        let (header, data) = (["-----BEGIN RSA PRIVATE", "KEY-----"].join(" "), "QUJD".repeat(16));
        for separator in ["\n", "\r\n", "\\n", "\n    ", "\nProc-Type: 4,ENCRYPTED\n\n"] {
            assert!(is_key(&format!("text {header}{separator}{data}")), "{separator:?}");
        }
        assert!(!is_key(&format!("{header}\n...\n-----END RSA PRIVATE KEY-----\n{data}")));
        assert!(!is_key(&format!("-----BEGIN CERTIFICATE-----\n{data}")));
    }
}
