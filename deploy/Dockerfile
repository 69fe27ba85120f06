# From the repository's root: docker build -f deploy/Dockerfile .
FROM rust:1.95-bookworm AS build
COPY Cargo.toml Cargo.lock /source/
COPY crates /source/crates
COPY xtask /source/xtask
RUN cargo build --manifest-path /source/Cargo.toml --release --locked -p crabbox-coordinator

FROM debian:bookworm-slim
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /source/target/release/crabbox-coordinator /usr/local/bin/
RUN install -d -o nobody -m 700 /state
USER nobody
ENV CRABBOX_STATE_DIR=/state
VOLUME /state
EXPOSE 8080
ENTRYPOINT ["crabbox-coordinator"]
CMD ["serve", "--listen", "0.0.0.0:8080"]
