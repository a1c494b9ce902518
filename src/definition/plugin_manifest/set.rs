//! The set of loaded plugin manifests, and the settings of their middleware.

use std::collections::HashMap;
use std::ops::Deref;

use super::reader::ManifestReader;
use super::{
    Component, ComponentKind, LaunchCommand, MiddlewareSettings, PluginManifest, PluginSource,
};
use crate::base::error::{Context, Error, Result};
use crate::base::json::Object;
use crate::base::setting::Setting;
use crate::base::text;
use crate::definition::mount::Mount;
use crate::format::schema::{self, StepBudget};

/// The check of middleware settings stops after this many errors.
const MAX_SETTINGS_ERRORS: usize = 5;

/// The loaded plugins, in load order. Other modules identify a plugin by its index here.
#[derive(Debug, Default)]
pub struct PluginManifests {
    manifests: Vec<PluginManifest>,
    /// For each component type, the index of its plugin and its index within that plugin.
    type_indexes: HashMap<String, (usize, usize)>,
    used_bytes: usize,
}

/// A middleware with its validated settings.
#[derive(Debug)]
pub struct ConfiguredMiddleware {
    pub type_name: String,
    pub settings: Object,
}

impl PluginManifests {
    /// Reads and validates each manifest. Fails with every error found.
    pub fn load(sources: &[PluginSource]) -> Result<Self> {
        let mut reader = ManifestReader::default();
        let manifests = Self::read_with(&mut reader, sources);
        Error::combine(reader.errors).map(|()| manifests)
    }

    /// Returns the valid parts of the manifests, ignoring their errors.
    pub fn load_unchecked(sources: &[PluginSource]) -> Self {
        Self::read_with(&mut ManifestReader::default(), sources)
    }

    fn read_with(reader: &mut ManifestReader, sources: &[PluginSource]) -> Self {
        let manifests = reader.read_manifests(sources);
        Self { used_bytes: reader.used_bytes, ..manifests.into_iter().collect() }
    }

    /// Returns the approximate memory of the manifests, in bytes.
    pub fn used_bytes(&self) -> usize {
        self.used_bytes
    }

    pub fn find_component(&self, type_name: &str) -> Option<&Component> {
        self.find_provider(type_name).map(|(_, component)| component)
    }

    /// Returns the component of type `type_name` and the index of its plugin.
    pub fn find_provider(&self, type_name: &str) -> Option<(usize, &Component)> {
        let (plugin_index, index) = *self.type_indexes.get(type_name)?;
        Some((plugin_index, &self.manifests[plugin_index].components[index]))
    }

    /// Whether the transform of type `type_name` runs in `phase`, which is `pre` or `post`.
    pub fn is_transform_in_phase(&self, type_name: &str, phase: &str) -> bool {
        match self.find_component(type_name).map(|component| &component.kind) {
            Some(ComponentKind::Transform { pre, post }) => {
                *(if phase == "pre" { pre } else { post })
            }
            _ => false,
        }
    }

    /// Iterates over every component, in load order.
    pub fn iter_components(&self) -> impl Iterator<Item = &Component> {
        self.manifests.iter().flat_map(|manifest| &manifest.components)
    }

    /// Iterates over every plugin's `files`.
    pub fn iter_mounts(&self) -> impl Iterator<Item = &Mount> {
        self.manifests.iter().flat_map(|manifest| &manifest.files)
    }

    pub fn requires_node(&self) -> bool {
        self.manifests
            .iter()
            .any(|manifest| matches!(manifest.launch, Some(LaunchCommand::Node(_))))
    }

    /// Fails for each plugin that must be started to list its tools.
    pub fn check_no_tool_discovery(&self) -> Result<()> {
        Error::combine(self.manifests.iter().filter(|manifest| manifest.discovers_tools).map(
            |manifest| {
                Error::new(format!("{} must be started to list its tools", manifest.format_label()))
                    .with_hint(format!("pass {} if you trust it to run", Setting::DiscoverTools))
            },
        ))
    }

    /// Fails for each plugin whose program is outside its directory, and so would not be packed.
    pub fn check_programs_are_packable(&self) -> Result<()> {
        Error::combine(self.manifests.iter().filter_map(|manifest| match &manifest.launch {
            Some(LaunchCommand::File { path, .. }) if !path.is_inside(&manifest.directory) => {
                let error =
                    Error::new(format!("its command {path} is outside the plugin directory"));
                Some(
                    error
                        .with_context(manifest.format_label())
                        .with_hint("only that directory is packed"),
                )
            }
            _ => None,
        }))
    }

    /// Returns every middleware in load order, with the user's settings or else the bundle's.
    /// Fails if settings are repeated, name no suitable middleware, or violate its schema.
    pub fn configure_middleware(
        &self,
        settings: &[MiddlewareSettings],
    ) -> Result<Vec<ConfiguredMiddleware>> {
        let mut errors = Vec::new();
        let mut effective: Vec<&MiddlewareSettings> = Vec::new();
        let from_user = settings.iter().filter(|entry| !entry.is_bundled);
        for entry in from_user.chain(settings.iter().filter(|entry| entry.is_bundled)) {
            if errors.len() == MAX_SETTINGS_ERRORS {
                break;
            }
            if !effective.iter().any(|other| other.type_name == entry.type_name) {
                effective.push(entry);
                errors.extend(self.check_settings_target(entry).err());
            } else if !entry.is_bundled {
                let name = text::format_quoted_list([&entry.type_name]);
                errors.push(Error::new(format!("{} sets {name} twice", Setting::PluginConfig)));
            }
        }
        Error::combine(std::mem::take(&mut errors))?;
        let (mut middleware, mut budget) = (Vec::new(), StepBudget::from_divisor(4));
        for component in self.iter_middleware() {
            let entry = effective.iter().find(|entry| entry.type_name == component.type_name);
            let value = entry.map(|entry| entry.value.clone()).unwrap_or_default();
            match validate_settings(component, value, &mut budget) {
                Ok(configured) => middleware.push(configured),
                Err(error) => errors.push(error),
            }
            if errors.len() == MAX_SETTINGS_ERRORS {
                break;
            }
        }
        Error::combine(errors).map(|()| middleware)
    }

    fn iter_middleware(&self) -> impl Iterator<Item = &Component> {
        self.iter_components()
            .filter(|component| matches!(component.kind, ComponentKind::Middleware { .. }))
    }

    /// Fails unless `settings` is for a loaded middleware. A bundle may configure only its own, or
    /// it could weaken the user's.
    fn check_settings_target(&self, settings: &MiddlewareSettings) -> Result<()> {
        let (type_name, flag) = (&settings.type_name, Setting::PluginConfig.to_string());
        let (reason, hint) = match self.find_provider(type_name) {
            Some((index, _)) if settings.is_bundled && !self[index].source.is_bundled => (
                "which none of its own plugins provides".into(),
                format!("override them: {flag} '{type_name}={{}}'"),
            ),
            Some((_, Component { kind: ComponentKind::Middleware { .. }, .. })) => return Ok(()),
            Some((_, Component { kind, .. })) => (
                format!("whose kind is \"{}\"", kind.as_str()),
                "only a middleware takes settings".into(),
            ),
            None => {
                let loaded = self.iter_middleware().map(|component| &component.type_name);
                let hint = format!("loaded middleware: {}", text::format_quoted_list(loaded));
                ("which no plugin provides".into(), hint)
            }
        };
        let origin = if settings.is_bundled { "the bundle's pluginConfig" } else { &flag };
        let name = text::format_quoted_list([type_name]);
        Err(Error::new(format!("{origin} has settings for {name}, {reason}")).with_hint(hint))
    }
}

fn validate_settings(
    component: &Component,
    settings: Object,
    budget: &mut StepBudget,
) -> Result<ConfiguredMiddleware> {
    let type_name = component.type_name.clone();
    if let Some(schema) = &component.schema {
        schema::validate_value_within(schema, &settings.clone().into(), budget)
            .context(|| format!("the settings of middleware \"{type_name}\""))
            .map_err(|error| {
                error.with_hint(format!("set them: {} {type_name}=JSON", Setting::PluginConfig))
            })?;
    }
    Ok(ConfiguredMiddleware { type_name, settings })
}

impl FromIterator<PluginManifest> for PluginManifests {
    fn from_iter<T: IntoIterator<Item = PluginManifest>>(manifests: T) -> Self {
        let manifests = Vec::from_iter(manifests);
        let mut type_indexes = HashMap::new();
        for (plugin_index, manifest) in manifests.iter().enumerate() {
            for (index, component) in manifest.components.iter().enumerate() {
                type_indexes.insert(component.type_name.clone(), (plugin_index, index));
            }
        }
        Self { manifests, type_indexes, used_bytes: 0 }
    }
}

impl Deref for PluginManifests {
    type Target = [PluginManifest];

    fn deref(&self) -> &[PluginManifest] {
        &self.manifests
    }
}
