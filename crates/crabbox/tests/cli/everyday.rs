//! Jobs, presets, profiles and starting a project.
