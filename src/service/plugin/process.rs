//! A plugin's process: how it starts, and when it is replaced.

use std::fmt::Write;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use super::route::{PROTOCOL_VERSION, PluginRouter};
use crate::base::error::{Error, Result};
use crate::base::json::Object;
use crate::definition::plugin_manifest::{ComponentKind, HookPhase, LaunchCommand, PluginManifest};
use crate::lock;
use crate::platform::process::{self, Command};
use crate::platform::rpc::{PendingRequest, Protocol, RestartCounter, RpcProcess};
use crate::platform::sandbox::{Confinement, Sandbox};

/// The version of the events that encoders receive.
const EVENTS_VERSION: u32 = 1;
/// How long a plugin has to acknowledge `cancel`.
const CANCEL_TIMEOUT: Duration = Duration::from_millis(500);

/// The process that receives one plugin's new calls.
#[derive(Default)]
pub struct ProcessSlot {
    current: Mutex<Option<Arc<PluginProcess>>>,
    pub restarts: RestartCounter,
}

pub struct PluginProcess {
    pub rpc: RpcProcess,
    router: Arc<PluginRouter>,
    /// Whether it failed to acknowledge a `cancel`.
    is_unresponsive: AtomicBool,
}

impl ProcessSlot {
    /// Returns the running process, or starts one. Fails if it cannot be started, or has exited
    /// too many times in a row.
    pub fn get_or_start(
        &self,
        manifest: &PluginManifest,
        sandbox: Option<&Arc<Sandbox>>,
    ) -> Result<Arc<PluginProcess>> {
        let mut current = lock(&self.current);
        if let Some(process) = current.as_ref().filter(|process| !process.is_retired()) {
            match process.rpc.get_exit_error() {
                Some(error) => self.restarts.record_restart(error)?,
                None => return Ok(process.clone()),
            }
        }
        Ok(current.insert(PluginProcess::start(manifest, sandbox)?.into()).clone())
    }

    /// Cancels `request`, and retires `process` unless it acknowledges that in time.
    pub fn cancel_request(&self, process: &PluginProcess, request: PendingRequest<'_>) {
        process.router.has_cancelled_call.store(true, Relaxed);
        let params = json!({"call": request.id()});
        drop(request);
        let Ok(cancellation) = process.rpc.send_request("cancel", params, "") else { return };
        let sent_at = Instant::now();
        // New calls wait for the outcome, so that none is sent to a process that is stuck.
        let mut current = lock(&self.current);
        let timeout = CANCEL_TIMEOUT.saturating_sub(sent_at.elapsed());
        let response = cancellation.receive_message(Some(timeout), None).ok().flatten();
        let is_acknowledged = response.is_some_and(|response| {
            response.contains_key("result") && response.get("error").is_none_or(Value::is_null)
        });
        if !is_acknowledged {
            process.is_unresponsive.store(true, Relaxed);
            current.take_if(|current| current.is_retired());
        }
    }

    /// Asks the process to exit, without waiting for it.
    pub fn request_shutdown(&self) {
        if let Some(process) = &*lock(&self.current) {
            process.rpc.send_untracked_request("shutdown", json!({}));
            process.rpc.close_stdin();
        }
    }
}

impl PluginProcess {
    /// Spawns the plugin and sends `init`, without waiting for the response.
    fn start(manifest: &PluginManifest, sandbox: Option<&Arc<Sandbox>>) -> Result<Self> {
        let directory = manifest.directory.canonicalize()?;
        let mut command = build_command(manifest)?;
        command.env = sandbox.map(|sandbox| sandbox.get_forwarded_variables()).unwrap_or_default();
        command.confinement =
            sandbox.map(|sandbox| Confinement::for_plugin(sandbox, &directory, &command.program));
        command.working_directory = Some(directory);
        let router = Arc::new(PluginRouter::new(manifest.capabilities.clone()));
        let shared_router = router.clone();
        let protocol = Protocol {
            is_json_rpc: false,
            route: Box::new(move |line, pending| shared_router.route_message(line, pending)),
        };
        let rpc = RpcProcess::start(command, protocol)?;
        rpc.send_untracked_request("init", build_init_params(manifest));
        Ok(Self { rpc, router, is_unresponsive: false.into() })
    }

    /// Whether the process gets no new calls. It still finishes those that other runs await.
    fn is_retired(&self) -> bool {
        self.is_unresponsive.load(Relaxed) || self.router.has_ambiguous_requests()
    }
}

impl Drop for PluginProcess {
    fn drop(&mut self) {
        if self.is_unresponsive.load(Relaxed) {
            self.rpc.kill();
        }
    }
}

fn build_command(manifest: &PluginManifest) -> Result<Command> {
    let find_on_path = |program: &str| {
        let error = Error::new(format!("its program {program} is not on PATH"));
        process::find_program(program)
            .ok_or(error.with_hint("install it, or add its directory to PATH"))
    };
    Ok(match &manifest.launch {
        // A symlink is not resolved: an interpreter finds its virtual environment by its own path.
        Some(LaunchCommand::File { path, args }) => {
            Command::new(path.parent().canonicalize()?.join(&*path.file_name())).args(args)
        }
        Some(LaunchCommand::SystemProgram { program, args }) if program.starts_with('/') => {
            Command::new(program).args(args)
        }
        Some(LaunchCommand::SystemProgram { program, args }) => {
            Command::new(find_on_path(program)?).args(args)
        }
        Some(LaunchCommand::Node(entry)) => Command::new(find_on_path("node")?)
            .args(["--import", &build_serve_module_url()])
            .args([entry.canonicalize()?]),
        None => return Err(Error::new("it has no program to start")),
    })
}

/// Returns the module that defines `serve` as a `data:` URL, which needs no file on disk.
fn build_serve_module_url() -> String {
    include_str!("serve.mjs").bytes().fold("data:text/javascript,".into(), |mut url, byte| {
        if byte.is_ascii_graphic() && !b"%#?".contains(&byte) {
            url.push(byte.into());
        } else {
            let _ = write!(url, "%{byte:02X}");
        }
        url
    })
}

fn build_init_params(manifest: &PluginManifest) -> Value {
    let mut after_actions = Object::new();
    for component in &manifest.components {
        if let ComponentKind::Middleware { hooks } = &component.kind {
            for (hook, _) in hooks {
                let actions = hook.get_allowed_actions(HookPhase::After);
                after_actions.insert(hook.as_str().into(), actions.into());
            }
        }
    }
    let mut params = json!({
        "protocol": PROTOCOL_VERSION,
        "events": EVENTS_VERSION,
        "capabilities": manifest.capabilities,
    });
    if !after_actions.is_empty() {
        params["seams"] = after_actions.into();
    }
    params
}
