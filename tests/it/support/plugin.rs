//! Test plugins, based on the Python program in `tests/data/plugin.py`.

use std::process::Command;

use serde_json::{Value, json};

use super::{
    TestCommand, TestEnvironment, With, build_demo_flow, build_node, is_program_missing, wait_until,
};

/// Returns a test environment, or `None` if Python is missing.
pub fn create_python_environment() -> Option<TestEnvironment> {
    (!is_program_missing("python3")).then(TestEnvironment::new)
}

/// Returns a component entry for a plugin manifest.
pub fn declare_component(type_name: &str, kind: &str) -> Value {
    json!({"componentType": type_name, "kind": kind})
}

/// Returns a flow whose only inner node, `step`, has the type `Probe`.
pub fn build_probe_flow() -> Value {
    build_demo_flow([build_node("Probe", "step")])
}

impl TestEnvironment {
    /// Writes `NAME/plugin.json`. It provides the node `Probe`, unless `fields` override that.
    pub fn write_plugin_manifest(&self, name: &str, fields: Value) {
        let defaults = json!({"name": name, "version": "1", "components": [declare_component("Probe", "node")]});
        self.write_json(format!("{name}/plugin.json"), &defaults.with(fields));
    }

    /// Like `write_plugin_manifest`, with a Python program whose methods `body` overrides.
    pub fn write_plugin(&self, name: &str, body: &str, fields: Value) {
        self.write_file(format!("{name}/main.py"), include_str!("../../data/plugin.py"));
        self.write_file(format!("{name}/body.py"), body);
        let command = json!({"command": ["python3", "-S", "main.py", self.path("journal")]});
        self.write_plugin_manifest(name, command.with(fields));
    }

    /// Returns the command that runs `flow` with the plugin `acme` on the input `{"query": "hi"}`.
    pub fn acme_flow_command(&self, flow: &Value) -> TestCommand {
        self.flow_command(flow).args("--plugin acme/plugin.json").input(json!({"query": "hi"}))
    }

    /// Returns the messages that the plugins have received, and a `pid` entry for each start.
    pub fn read_journal(&self) -> Vec<Value> {
        let text = std::fs::read_to_string(self.path("journal")).unwrap_or_default();
        text.lines().filter_map(|line| serde_json::from_str(line).ok()).collect()
    }

    /// Returns the params of each request for `method`.
    pub fn get_plugin_calls(&self, method: &str) -> Vec<Value> {
        let calls = self.read_journal().into_iter().filter(|frame| frame["method"] == method);
        calls.map(|mut frame| frame["params"].take()).collect()
    }

    pub fn get_plugin_pids(&self) -> Vec<u64> {
        self.read_journal().iter().filter_map(|entry| entry["pid"].as_u64()).collect()
    }

    /// Waits until every process in the journal has exited. A zombie counts as exited.
    #[track_caller]
    pub fn assert_plugins_exited(&self) {
        let is_alive = |pid: &u64| {
            let state = match std::fs::read_to_string(format!("/proc/{pid}/stat")) {
                Ok(stat) => stat.rsplit(") ").next().unwrap().to_owned(),
                Err(_) if cfg!(target_os = "linux") => return false,
                Err(_) => {
                    let ps_output =
                        Command::new("ps").args(["-o", "stat=", "-p", &pid.to_string()]).output();
                    String::from_utf8(ps_output.unwrap().stdout).unwrap()
                }
            };
            !state.is_empty() && !state.starts_with('Z')
        };
        let pids = self.get_plugin_pids();
        assert!(!pids.is_empty(), "no plugin was started");
        wait_until(|| !pids.iter().any(is_alive), || format!("the processes {pids:?} to end"));
    }
}
