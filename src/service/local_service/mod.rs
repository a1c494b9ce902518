//! The services that a plan declares. Each starts on first use and is shared by all runs.

mod instance;

use std::sync::{Arc, Mutex};
use std::time::Duration;

use crate::base::cancel::CancellationToken;
use crate::base::error::{Error, Result};
use crate::definition::service::{self, ServiceDefinition};
use crate::lock;
use crate::platform::fs::TreePath;
use crate::platform::http::{ServiceEndpoint, Url};
use crate::platform::sandbox::Sandbox;
use instance::ServiceInstance;

/// How long a failed start is reported to further requests before another start is attempted.
const START_RETRY_DELAY: Duration = Duration::from_secs(10);

/// A shared handle to a plan's services.
#[derive(Clone, Default)]
pub struct LocalServices(Arc<Registry>);

#[derive(Default)]
struct Registry {
    definitions: Vec<ServiceDefinition>,
    /// The latest instance of each definition.
    instances: Mutex<Vec<Option<Arc<ServiceInstance>>>>,
    tools_directory: Option<TreePath>,
    sandbox: Option<Arc<Sandbox>>,
}

impl LocalServices {
    pub fn new(
        definitions: &[ServiceDefinition],
        tools_directory: Option<&TreePath>,
        sandbox: Option<Arc<Sandbox>>,
    ) -> Self {
        Self(Arc::new(Registry {
            definitions: definitions.into(),
            instances: Mutex::new(vec![None; definitions.len()]),
            tools_directory: tools_directory.cloned(),
            sandbox,
        }))
    }

    /// Like [`Self::start_service`] for a `service://` URL; returns `None` for any other URL.
    pub fn start_for_url(
        &self,
        url: &Url,
        cancel: &CancellationToken,
    ) -> Result<Option<Arc<dyn ServiceEndpoint>>> {
        url.service_name().map(|name| self.start_service(name, cancel)).transpose()
    }

    /// Starts the service that the URL template `url` names literally, if any. Callers use it
    /// before they apply a timeout that should not include the start.
    pub fn prestart_for_template(&self, url: &str, cancel: &CancellationToken) -> Result<()> {
        let name = Url::find_service_name(url).filter(|name| !name.contains("{{"));
        name.map_or(Ok(()), |name| self.start_service(name, cancel).map(drop))
    }

    /// Returns the service `name` once it is ready, starting it if necessary. Fails if it is
    /// undeclared, exits or is not ready in time.
    ///
    /// An exit fails at least one request; a request after that starts a new instance.
    pub fn start_service(
        &self,
        name: &str,
        cancel: &CancellationToken,
    ) -> Result<Arc<dyn ServiceEndpoint>> {
        let Registry { definitions, instances, tools_directory, sandbox } = &*self.0;
        let index = service::find_service(definitions, name);
        let index = index.ok_or_else(|| service::create_undeclared_error(definitions, name))?;
        let mut instances = lock(instances);
        instances[index].take_if(|instance| instance.can_be_replaced(START_RETRY_DELAY));
        let instance = match &instances[index] {
            Some(instance) => instance.clone(),
            None => {
                let instance = ServiceInstance::spawn(
                    &definitions[index],
                    tools_directory.as_ref(),
                    sandbox.as_ref(),
                );
                let add_context =
                    |error: Error| instance::to_service_error(error, &definitions[index]);
                instances[index].insert(Arc::new(instance.map_err(add_context)?)).clone()
            }
        };
        drop(instances);
        instance.wait_until_ready(cancel)?;
        Ok(instance)
    }

    /// Terminates the running services, even if other threads still refer to them.
    pub fn stop_all(&self) {
        lock(&self.0.instances).iter().flatten().for_each(|instance| instance.stop_process());
    }
}
